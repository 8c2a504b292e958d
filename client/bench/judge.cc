#include "client/bench/judge.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <unordered_map>

#include "client/bench/statistics.h"

namespace quantd::bench {
namespace {

// In standard deviations of the fleet. One healthy card in 4,000 is past the first. A card has many
// kernels, and so many chances to be past the second.
constexpr double kCardDeviations = 3.5, kKernelDeviations = 4.5;
// Past these nothing can be told: the fleet's noise, and one kernel's or the whole card's spread.
constexpr double kMostFleetNoise = 0.15, kMostSpread = 0.5;
constexpr double kMostBehindFastest = 0.10;

// Sound rows of one kind.
struct Rows {
  std::vector<double> seconds, noises;
};

// Means over some of a card's rows. Long rows count most: slow memory hardly shows in a launch that
// is all latency.
struct Score {
  double weight = 0;
  // The logarithm of the speed over the peers'.
  double speed = 0;
  double noise = 0, peers_noise = 0;

  void Add(const Row& row, double peers_seconds, double their_noise) {
    weight += peers_seconds;
    const double share = peers_seconds / weight;
    speed = std::lerp(speed, std::log(peers_seconds / row.seconds), share);
    noise = std::lerp(noise, row.noise, share);
    peers_noise = std::lerp(peers_noise, their_noise, share);
  }
};

struct KernelScore : Score {
  std::string name;
  // Its `speed` less the median of that of the card's other kernels. What all of a card's kernels
  // share is gone from this, so it scatters less.
  double standing = 0;
};

struct Card {
  DeviceRun* device;
  Score whole;
  // Those of its typical row, whether it has peers or not.
  double noise = 0, spread = 0;
  std::map<uint64_t, KernelScore> kernels;
};

using RowsByKind = std::unordered_map<uint64_t, Rows>;

void AddSoundRows(const DeviceRun& device, RowsByKind& kinds) {
  for (const Row& row : device.rows) {
    if (!row.current || !device.IsSound(row)) continue;
    kinds[row.kind].seconds.push_back(row.seconds);
    kinds[row.kind].noises.push_back(row.noise);
  }
}

// The median over the card's time, which a few disturbed rows do not move.
double Typical(const DeviceRun& device, double Row::* figure) {
  std::vector<std::pair<double, double>> rows;
  double left = 0;
  for (const Row& row : device.rows) left += rows.emplace_back(row.*figure, row.seconds).second / 2;
  std::ranges::sort(rows);
  for (const auto& [value, seconds] : rows) {
    left -= seconds;
    if (left < 0) return value;
  }
  return 0;
}

// `fleet` must be sorted.
Card Rate(DeviceRun& device, RowsByKind& fleet) {
  Card card{.device = &device,
            .noise = Typical(device, &Row::noise),
            .spread = Typical(device, &Row::spread)};
  RowsByKind own;
  AddSoundRows(device, own);
  for (const Row& row : device.rows) {
    if (!row.current || row.seconds == 0) continue;
    const Rows &all = fleet[row.kind], &left_out = own[row.kind];
    if (all.seconds.size() == left_out.seconds.size()) continue;
    const double seconds = MedianWithout(all.seconds, left_out.seconds),
                 noise = MedianWithout(all.noises, left_out.noises);
    card.whole.Add(row, seconds, noise);
    card.kernels[row.family].Add(row, seconds, noise);
    card.kernels[row.family].name = row.kernel;
  }
  std::vector<double> speeds;
  speeds.reserve(card.kernels.size());
  for (const auto& [family, kernel] : card.kernels) speeds.push_back(kernel.speed);
  std::ranges::sort(speeds);
  card.whole.noise = card.noise;
  for (auto& [family, kernel] : card.kernels) {
    kernel.standing = speeds.size() < 2 ? 0 : kernel.speed - MedianWithout(speeds, {kernel.speed});
    // Ten samples can be close together by chance.
    kernel.noise = std::max(kernel.noise, card.noise);
  }
  return card;
}

// The standard deviations of the cards' speeds, and the speed that the fastest tenth reach.
struct Scatter {
  std::map<std::string, double> of_model, fastest;
  std::map<uint64_t, double> of_kernel, of_standing;

  explicit Scatter(const std::vector<Card>& cards) {
    std::map<std::string, std::vector<double>> models;
    std::map<uint64_t, std::vector<double>> kernels, standings;
    for (const Card& card : cards) {
      if (card.device->busy || card.whole.weight == 0) continue;
      models[card.device->Field("model")].push_back(card.whole.speed);
      for (const auto& [family, kernel] : card.kernels) {
        kernels[family].push_back(kernel.speed);
        standings[family].push_back(kernel.standing);
      }
    }
    for (auto& [model, speeds] : models) {
      of_model[model] = Deviation(speeds);
      std::ranges::sort(speeds, std::greater());
      fastest[model] = speeds[speeds.size() / 10];
    }
    for (const auto& [family, speeds] : kernels) of_kernel[family] = Deviation(speeds);
    for (const auto& [family, speeds] : standings) of_standing[family] = Deviation(speeds);
  }
};

double Tolerance(const Score& score, double by_chance) {
  return std::max({kLeastNoise, score.peers_noise, std::expm1(by_chance)});
}

// The better first.
enum class Grade : uint8_t { kFine, kDoubtful, kSlow };

Grade GradeOf(double speed, const Score& score, double by_chance) {
  const double lag = std::expm1(-speed), tolerance = Tolerance(score, by_chance);
  if (lag > std::max(tolerance, score.noise)) return Grade::kSlow;
  return lag > std::min(tolerance, kSuspectLag) ? Grade::kDoubtful : Grade::kFine;
}

Grade GradeAgainstPeers(const Card& card, Scatter& scatter) {
  DeviceRun& device = *card.device;
  const double by_chance = kCardDeviations * scatter.of_model[device.Field("model")];
  const Grade whole = GradeOf(card.whole.speed, card.whole, by_chance);
  device.relative_speed = std::exp(card.whole.speed);
  device.noise = std::max(Tolerance(card.whole, by_chance), card.whole.noise);
  Grade worst = std::max(whole, device.noise > kMostFleetNoise ? Grade::kDoubtful : Grade::kFine);
  // Where most cards are slow, the median is slow too.
  const double behind = scatter.fastest[device.Field("model")] - card.whole.speed;
  if (whole != Grade::kSlow && !device.busy && std::expm1(behind) > kMostBehindFastest) {
    device.of_fastest = std::exp(-behind);
    worst = Grade::kDoubtful;
  }
  for (const auto& [family, kernel] : card.kernels) {
    Grade grade = Grade::kFine;
    // A card may be fast on its other kernels, and no slower than its peers on this one.
    if (std::expm1(-kernel.speed) > kLeastNoise / 2)
      grade = GradeOf(kernel.standing, kernel, kKernelDeviations * scatter.of_standing[family]);
    // Most of its kernels may be slow, and yet too few to show in the whole.
    if (whole != Grade::kSlow &&
        GradeOf(kernel.speed, kernel, kKernelDeviations * scatter.of_kernel[family]) ==
            Grade::kSlow)
      grade = Grade::kSlow;
    if (grade != Grade::kFine)
      device.slow_kernels.push_back({kernel.name, family, std::exp(kernel.speed)});
    worst = std::max({worst, grade, kernel.noise > kMostSpread ? Grade::kDoubtful : Grade::kFine});
  }
  std::ranges::sort(device.slow_kernels, {}, &KernelSpeed::relative_speed);
  return worst;
}

Verdict VerdictOf(const Card& card, Grade grade, bool failed) {
  const DeviceRun& device = *card.device;
  if (grade == Grade::kSlow && !device.busy) return Verdict::kSlow;
  if (failed || (device.rows.empty() && !device.unfinished) ||
      std::ranges::any_of(device.rows,
                          [](const Row& row) { return row.current && row.seconds == 0; }))
    return Verdict::kFailed;
  if (device.busy) return Verdict::kBusy;
  if (grade == Grade::kDoubtful || device.unfinished || card.noise > kMostOwnNoise ||
      card.spread > kMostSpread)
    return Verdict::kInconclusive;
  return device.relative_speed ? Verdict::kOk : Verdict::kAlone;
}

}  // namespace

void JudgeFleet(Results& results) {
  RowsByKind fleet;
  for (const DeviceRun& device : results.devices) AddSoundRows(device, fleet);
  for (auto& [kind, rows] : fleet) {
    std::ranges::sort(rows.seconds);
    std::ranges::sort(rows.noises);
  }
  std::vector<Card> cards;
  for (DeviceRun& device : results.devices) {
    if (device.current) cards.push_back(Rate(device, fleet));
  }
  Scatter scatter(cards);
  std::set<std::string> failed;
  for (const Failure& failure : results.failures) failed.insert(failure.run + failure.place.Name());
  for (const Card& card : cards) {
    DeviceRun& device = *card.device;
    device.relative_speed.reset();
    device.noise = kLeastNoise;
    const Grade grade = card.whole.weight > 0 ? GradeAgainstPeers(card, scatter) : Grade::kFine;
    device.verdict = VerdictOf(card, grade, failed.contains(device.run + device.place.Name()));
    device.noise = std::max(device.noise, card.noise);
    if (card.spread > kMostSpread) device.noise = std::max(device.noise, card.spread);
  }
}

}  // namespace quantd::bench
