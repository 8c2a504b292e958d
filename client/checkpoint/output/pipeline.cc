#include "client/checkpoint/output/pipeline.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <set>
#include <utility>

#include "base/source_fault.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/output/copy.h"
#include "client/checkpoint/output/pass.h"
#include "client/checkpoint/steps/scan.h"

namespace quantd {
namespace {

// Steps are taken this much at a time, so that a set that is read twice is found in the page cache,
// and memory does not grow with the model.
constexpr int64_t kRoundBytes = 512 << 20;

bool UsesAmax(const Step& step) { return step.Quantizes() && step.cast()->NeedsAmaxPass(); }

Place PlaceOf(const InFile& file, const Strides& strides) {
  return {file, strides.pitch, strides.transposed_rows};
}

// A round runs on, by up to its own size, to the end of the fused sets that it has begun.
std::vector<std::span<const Step>> CutRounds(std::span<const Step> steps) {
  std::map<std::string_view, size_t> last;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (UsesAmax(steps[i]) && !steps[i].fused_set().empty()) last[steps[i].fused_set()] = i;
  }
  std::vector<std::span<const Step>> rounds;
  size_t first = 0, open_until = 0;
  int64_t bytes = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    const int64_t more = steps[i].InputBytes();
    if (bytes > 0 && more > 0 && bytes + more > kRoundBytes * (i <= open_until ? 2 : 1)) {
      rounds.push_back(steps.subspan(first, i - first));
      first = i, bytes = 0, open_until = 0;
    }
    bytes += more;
    if (const auto set = last.find(steps[i].fused_set()); set != last.end())
      open_until = std::max(open_until, set->second);
  }
  rounds.push_back(steps.subspan(first));
  return rounds;
}

// Fetches what the steps will read of remote files, in a few large requests.
absl::StatusOr<std::vector<std::shared_ptr<void>>> HoldInputs(std::span<const Step> steps,
                                                              const Client::Progress& progress) {
  std::map<const Remote*, std::vector<Remote::Range>> ranges;
  for (const Step& step : steps) {
    const auto* quantize = step.As<Quantize>();
    const WideInput* wide = quantize == nullptr ? nullptr : std::get_if<WideInput>(&quantize->from);
    if (const auto* copy = step.As<Copy>()) wide = &copy->from;
    if (const auto* compare = step.As<Compare>()) wide = &compare->original;
    for (const SourceTensor& tensor : step.Read()) {
      int64_t bytes = tensor->bytes;
      // A matrix of a stack that has inputs first is a part of each of the stored rows.
      if (wide != nullptr && wide->tensor.entry == tensor.entry && wide->strides.pitch > 0)
        bytes = (tensor->shape[1] - 1) * wide->strides.pitch + bytes / tensor->shape[1];
      if (const Remote* remote = tensor.shard->file.remote())
        ranges[remote].push_back({tensor->offset, tensor->offset + bytes});
    }
  }
  std::vector<std::shared_ptr<void>> held;
  for (auto& [remote, own] : ranges) {
    QD_ASSIGN_OR_RETURN(held.emplace_back(),
                        remote->Hold(std::move(own), [&] { return progress(0); }));
  }
  return held;
}

}  // namespace

// Daemons take and give FP8 scales as F32. Ones that are stored otherwise pass through these.
struct Pipeline::Scales {
  std::vector<float> in, out;
};

struct Pipeline::Sink {
  // Null to measure only.
  const OutputFile* output = nullptr;
  bool shared = false;

  InFile Locate(const TensorEntry& tensor, int64_t offset = 0) const {
    InFile file = output->Find(tensor);
    file.shared = shared;
    file.offset += offset;
    return file;
  }

  void PlaceOutputs(const Step& step, Scales& scales, Job& job) const {
    const auto* quantize = step.As<Quantize>();
    if (quantize == nullptr) {
      const WideOutput& to = step.wide_output();
      job.places[kValues] = PlaceOf(Locate(to.tensor, to.offset), to.strides);
      return;
    }
    for (const Part part : kParts) {
      if (!job.cast.Writes(part)) continue;
      if (part == kScale && quantize->to[part].bytes != job.cast.ExtentOf(part).bytes()) {
        scales.out.resize(job.cast.ExtentOf(part).bytes() / sizeof(float));
        job.places[part] = {InMemory{scales.out.data()}};
      } else {
        job.places[part] = {Locate(quantize->to[part])};
      }
    }
  }

  absl::Status WriteScales(const Quantize& quantize, const Scales& scales, const Job& job) const {
    if (!scales.out.empty())
      QD_RETURN_IF_ERROR(output->WriteFloats(quantize.to[kScale], scales.out));
    if (quantize.global_scale.dtype.empty()) return absl::OkStatus();
    const float stored = quantize.global_scale_divides ? 1 / job.global_scale : job.global_scale;
    return output->WriteFloats(quantize.global_scale, {&stored, 1});
  }
};

int64_t WorkBytes(std::span<const Step> steps) {
  int64_t bytes = 0;
  for (const Step& step : steps)
    bytes += step.cast() == nullptr ? step.InputBytes() : step.cast()->ExtentOf(kValues).bytes();
  return bytes;
}

Pipeline::Pipeline(const Plan& plan, const Client& client, Client::Progress progress)
    : plan_(plan),
      client_(client),
      progress_(std::move(progress)),
      shared_input_(std::ranges::all_of(plan.Shards(), [&](const Shard* shard) {
        return shard->file.remote() == nullptr &&
               client.Shares({.file = &shard->file, .modified_ns = shard->modified_ns}, false);
      })) {
  for (const Step& step : plan.steps) {
    if (UsesAmax(step) && !step.fused_set().empty()) sets_.emplace(step.fused_set(), &step);
  }
}

InFile Pipeline::Locate(const SourceTensor& tensor) const {
  return {&tensor.shard->file, tensor->offset, shared_input_, tensor.shard->modified_ns};
}

// A job with its inputs placed.
absl::StatusOr<Job> Pipeline::Reading(const Step& step, const Cast& cast, Scales& scales) const {
  Job job{.name = "tensor " + step.name, .cast = cast, .refuse_nonfinite = plan_.weights};
  const auto* quantize = step.As<Quantize>();
  const WideInput* wide = quantize == nullptr ? nullptr : std::get_if<WideInput>(&quantize->from);
  if (const auto* compare = step.As<Compare>()) wide = &compare->original;
  if (wide != nullptr) job.places[kValues] = PlaceOf(Locate(wide->tensor), wide->strides);
  if (cast.kernel.calibrated) {
    QD_ASSIGN_OR_RETURN(InputStatistics statistics, Read(*quantize->statistics));
    job.statistics = std::make_shared<InputStatistics>(std::move(statistics));
    if (const SourceTensor& rows = quantize->statistics->row_weights)
      job.places[kRowWeights] = {InFile{&rows.shard->file, rows->offset}};
  }
  const QuantizedInput* input = step.quantized_input();
  if (input == nullptr) return job;
  if (quantize != nullptr) job.source = std::make_shared<Job>(job.name, input->cast);
  Job& reader = job.source ? *job.source : job;
  reader.places[kData] = {Locate(input->data)};
  if (!input->scale) return job;
  if (input->cast.kernel.format->float_scales() && input->scale->dtype != "F32") {
    QD_ASSIGN_OR_RETURN(scales.in, input->scale.ReadFloats());
    reader.places[kScale] = {InMemory{scales.in.data()}};
  } else {
    reader.places[kScale] = {Locate(input->scale)};
  }
  return job;
}

bool Pipeline::HasPartnerOutside(const Step& step, std::span<const Step> steps) const {
  const auto [first, end] = sets_.equal_range(step.fused_set());
  return std::any_of(first, end, [&](const auto& member) {
    return std::less()(member.second, steps.data()) || std::greater()(member.second, &steps.back());
  });
}

// A partner that is not among `steps` is read too.
absl::StatusOr<std::map<const Step*, float>> Pipeline::FindAmaxes(
    std::span<const Step> steps) const {
  std::set<const Step*> members;
  for (const Step& step : steps) {
    if (!UsesAmax(step) || !HasPartnerOutside(step, steps) || !members.insert(&step).second)
      continue;
    for (auto [member, end] = sets_.equal_range(step.fused_set()); member != end; ++member)
      members.insert(member->second);
  }
  std::vector<Job> jobs;
  std::deque<Scales> scales;
  for (const Step* step : members) {
    QD_ASSIGN_OR_RETURN(const Job job,
                        Reading(*step, step->cast()->AmaxPass(), scales.emplace_back()));
    jobs.push_back(job.AmaxPass());
  }
  QD_RETURN_IF_ERROR(client_.Run(jobs, [&](int64_t /*bytes*/) { return progress_(0); }));
  std::map<const Step*, float> amaxes;
  std::map<std::string_view, float> of_set;
  for (auto job = jobs.begin(); const Step* step : members) {
    amaxes[step] = (job++)->amax;
    of_set[step->fused_set()] = std::max(of_set[step->fused_set()], amaxes[step]);
  }
  for (auto& [step, amax] : amaxes) {
    if (!step->fused_set().empty()) amax = of_set[step->fused_set()];
  }
  return amaxes;
}

absl::Status Pipeline::CastAll(std::span<const Step> steps, const Sink& sink,
                               std::span<StepResult> results) const {
  QD_ASSIGN_OR_RETURN(const auto amaxes, FindAmaxes(steps));
  std::vector<Job> jobs;
  std::vector<Scales> scales(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    if (step.cast() == nullptr) continue;
    Cast cast = *step.cast();
    if (amaxes.contains(&step)) cast.options.amax = amaxes.at(&step);
    QD_ASSIGN_OR_RETURN(Job job, Reading(step, cast, scales[i]));
    job.amax_set = step.fused_set();
    if (sink.output == nullptr) {
      job.measuring = Measuring::kOnly;
    } else {
      job.measuring = plan_.weights && step.Quantizes() ? Measuring::kAlso : Measuring::kOff;
      sink.PlaceOutputs(step, scales[i], job);
    }
    jobs.push_back(std::move(job));
  }
  QD_RETURN_IF_ERROR(client_.Run(jobs, progress_));
  auto job = jobs.begin();
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i].cast() == nullptr) continue;
    results[i] = {job->error, job->nonfinite, !std::isfinite(job->error.noise)};
    if (const auto* quantize = steps[i].As<Quantize>();
        quantize != nullptr && sink.output != nullptr)
      QD_RETURN_IF_ERROR(sink.WriteScales(*quantize, scales[i], *job));
    ++job;
  }
  return absl::OkStatus();
}

absl::Status Pipeline::WriteRound(std::span<const Step> steps, const Sink& sink,
                                  std::span<StepResult> results,
                                  std::map<std::string_view, const TensorEntry*>& suspects) const {
  for (size_t i = 0; i < steps.size(); ++i) {
    if (const auto* copy = steps[i].As<Copy>()) {
      QD_RETURN_IF_ERROR(CopyTensor(*copy, *sink.output, plan_.weights, progress_));
    } else if (const auto* pass = steps[i].As<Pass>()) {
      QD_ASSIGN_OR_RETURN(results[i], PassTensor(*pass, *sink.output, progress_));
    } else if (const auto* dequantize = steps[i].As<Dequantize>()) {
      QD_ASSIGN_OR_RETURN(const bool suspect, MayOverflow(*dequantize));
      if (suspect) suspects.emplace(dequantize->to.tensor.name, &dequantize->to.tensor);
    }
  }
  return CastAll(steps, sink, results);
}

absl::StatusOr<std::vector<StepResult>> Pipeline::Run(std::span<const Step> steps,
                                                      const Sink& sink) const {
  std::vector<StepResult> results(steps.size());
  // The tensors in which a step may put an infinity.
  std::map<std::string_view, const TensorEntry*> suspects;
  for (const std::span<const Step> round : CutRounds(steps)) {
    const std::span own = std::span(results).subspan(round.data() - steps.data());
    QD_ASSIGN_OR_RETURN(const auto held, HoldInputs(round, progress_));
    QD_RETURN_IF_ERROR(sink.output == nullptr ? CastAll(round, sink, own)
                                              : WriteRound(round, sink, own, suspects));
  }
  for (const auto& [name, tensor] : suspects) {
    QD_ASSIGN_OR_RETURN(const bool overflows, sink.output->HasInfinity(*tensor));
    if (!overflows) continue;
    return SourceFault("tensor ", name, " has values that overflow ", tensor->dtype,
                       tensor->dtype == "F16" ? "; dequantize it with --dtype bf16" : "");
  }
  return results;
}

absl::StatusOr<std::vector<StepResult>> Pipeline::Write(std::span<const Step> steps,
                                                        const OutputFile& output,
                                                        bool shared) const {
  return Run(steps, {&output, shared});
}

// A dequantize's kernel reports nothing, so this refuses a model's NaNs too.
absl::StatusOr<bool> Pipeline::MayOverflow(const Dequantize& dequantize) const {
  // A cast file is restored to the bytes that other libraries give, infinities included.
  if (!plan_.weights) return false;
  QD_ASSIGN_OR_RETURN(const Scan scan, Scan::Of(dequantize.from));
  if (const std::string fault = scan.Fault(dequantize.from); !fault.empty())
    return SourceFault("tensor ", fault);
  // A little under the largest F16 and BF16, which leaves room for roundings.
  return scan.bound > (dequantize.from.cast.kernel.dtype == DType::kF16 ? 65000 : 3.3e38);
}

absl::StatusOr<std::vector<CastError>> Pipeline::Measure() const {
  QD_ASSIGN_OR_RETURN(const std::vector<StepResult> results, Run(plan_.steps, {}));
  std::vector<CastError> errors(results.size());
  std::ranges::transform(results, errors.begin(), &StepResult::error);
  return errors;
}

}  // namespace quantd
