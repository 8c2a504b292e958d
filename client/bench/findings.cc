#include "client/bench/findings.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/bench/readings.h"

namespace quantd::bench {
namespace {

constexpr size_t kMostKernelsNamed = 3;

Finding About(const DeviceRun& device, Finding::Kind kind, std::string reason) {
  return {.kind = kind,
          .place = device.place,
          .model = device.Field("model"),
          .reason = std::move(reason),
          .relative_speed = device.relative_speed,
          .kernels = device.slow_kernels,
          .readings = Member(device.json, "readings")};
}

// The device must have a relative speed.
std::string HowFarOff(const DeviceRun& device) {
  const std::vector<KernelSpeed>& kernels = device.slow_kernels;
  std::string text =
      absl::StrFormat("at %.3f of its peers' speed", device.relative_speed.value_or(0));
  for (size_t i = 0; i < std::min(kernels.size(), kMostKernelsNamed); ++i)
    absl::StrAppendFormat(&text, ", %s at %.3f", kernels[i].kernel, kernels[i].relative_speed);
  if (kernels.size() > kMostKernelsNamed)
    absl::StrAppend(&text, ", and ", kernels.size() - kMostKernelsNamed, " more kernels");
  return text;
}

std::string WhyInconclusive(const DeviceRun& device) {
  std::string why = absl::StrFormat("too noisy to judge: noise is %.0f%%", 100 * device.noise);
  if (!device.slow_kernels.empty()) why = "too noisy to judge on every kernel";
  if (device.of_fastest)
    why = absl::StrFormat("its model's cards are far apart, and it is at %.3f of the fastest",
                          *device.of_fastest);
  if (device.verdict == Verdict::kAlone)
    why = "nothing to judge it by: no other card of its model, and no baseline";
  if (device.busy) why = "other processes used it";
  if (device.unfinished)
    why = absl::StrCat("the sweep was interrupted after ", device.rows.size(), " of its rows");
  return device.relative_speed ? absl::StrCat(why, "; ", HowFarOff(device)) : why;
}

std::string FailedRows(const DeviceRun& device) {
  const auto failed = [](const Row& row) { return row.current && row.seconds == 0; };
  const auto first = std::ranges::find_if(device.rows, failed);
  if (first == device.rows.end()) return "";
  return absl::StrCat(std::ranges::count_if(device.rows, failed), " of ", device.rows.size(),
                      " rows failed; ", first->kernel, " ", first->Shape(), ": ", first->error);
}

// Runs that could not judge the card neither start a streak nor end one.
std::string Since(const DeviceRun& device, const Timeline& timeline) {
  const std::vector<const DeviceRun*>& runs = timeline.Of(device.place);
  std::string since;
  for (auto run = std::find(runs.rbegin(), runs.rend(), &device); run != runs.rend(); ++run) {
    const Verdict verdict = (*run)->verdict;
    if (*run == &device) continue;
    if (verdict == Verdict::kSlow || !(*run)->regressions.empty()) {
      since = (*run)->Field("time");
    } else if (verdict == Verdict::kOk || verdict == Verdict::kAlone) {
      break;
    }
  }
  return since;
}

Finding Slowness(const DeviceRun& device) {
  const std::vector<Regression>& regressions = device.regressions;
  Finding finding = About(device, Finding::kSlow, "");
  if (device.verdict == Verdict::kSlow) finding.reason = HowFarOff(device);
  finding.regressed = !regressions.empty();
  if (!finding.regressed) return finding;
  const Regression& worst = *std::ranges::min_element(
      regressions, {}, [](const Regression& one) { return one.row.relative_speed; });
  if (device.verdict == Verdict::kSlow) {
    absl::StrAppendFormat(&finding.reason, "; down to %.3f of the baseline",
                          worst.row.relative_speed);
    return finding;
  }
  finding.kind = Finding::kRegressed;
  finding.relative_speed = worst.row.relative_speed;
  finding.kernels = {worst.row};
  finding.reason = absl::StrFormat(
      "%d of %d rows are slower than in the baseline; %s %s is at %.3f", regressions.size(),
      device.rows.size(), worst.row.kernel, worst.shape, worst.row.relative_speed);
  return finding;
}

}  // namespace

std::vector<Finding> ListFindings(const Results& results, const Timeline& timeline,
                                  std::vector<Finding> others) {
  std::vector<Finding> findings = std::move(others);
  std::map<std::string, const Failure*> failures;
  for (const Failure& failure : results.failures) {
    if (failure.current) failures[failure.run + failure.place.Name()] = &failure;
  }

  for (const DeviceRun& device : results.devices) {
    if (!device.current) continue;
    const Verdict verdict = device.verdict;
    const auto failure = failures.extract(device.run + device.place.Name());
    const std::string failed = failure ? failure.mapped()->error : FailedRows(device);
    if (!failed.empty() || verdict == Verdict::kFailed)
      findings.push_back(
          About(device, Finding::kFailed, failed.empty() ? "it gave no row" : failed));
    if (verdict == Verdict::kSlow || !device.regressions.empty()) {
      findings.push_back(Slowness(device));
      findings.back().since = Since(device, timeline);
    }
    if (verdict == Verdict::kInconclusive || verdict == Verdict::kBusy ||
        (verdict == Verdict::kAlone && !device.compared))
      findings.push_back(About(device, Finding::kInconclusive, WhyInconclusive(device)));
    if (std::string harm = DescribeHarm(Member(device.json, "readings")); !harm.empty())
      findings.push_back(About(device, Finding::kDegraded, std::move(harm)));
  }
  for (const auto& [key, failure] : failures)
    findings.push_back(
        {.kind = Finding::kFailed, .place = failure->place, .reason = failure->error});
  std::ranges::stable_sort(
      findings, {}, [](const Finding& one) { return std::pair(one.kind, one.place.Name()); });
  return findings;
}

std::string CountFindings(const std::vector<Finding>& findings) {
  std::map<Finding::Kind, int, std::greater<>> counts;
  for (const Finding& finding : findings) ++counts[finding.kind];
  return absl::StrJoin(counts, ", ", [](std::string* out, const auto& count) {
    absl::StrAppend(out, count.second, " ", Finding::kNames[count.first]);
  });
}

std::string Summary(const Results& results) {
  std::set<std::string> cards, hosts;
  for (const DeviceRun& device : results.devices) {
    if (!device.current) continue;
    cards.insert(device.place.Name());
    hosts.insert(device.place.host);
  }
  return absl::StrCat(
      results.IsPartial() ? "PARTIAL: the sweep was interrupted. " : "", cards.size(),
      cards.size() == 1 ? " device on " : " devices on ", hosts.size(),
      hosts.size() == 1 ? " host: " : " hosts: ",
      results.findings.empty() ? "nothing needs attention" : CountFindings(results.findings), ".");
}

}  // namespace quantd::bench
