#include "client/checkpoint/pipeline.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <future>
#include <map>

#include "base/status_macros.h"
#include "client/checkpoint/output_files.h"

namespace quantd {
namespace {

constexpr int64_t kCopyBytes = 2 << 20;

bool UsesAmax(const Step& step) { return step.cast && step.cast->NeedsAmaxPass(); }

class Pipeline {
 public:
  // With no `output`, it only measures.
  Pipeline(const Plan& plan, const OutputFiles* output, const Client& client,
           const Client::Progress& progress)
      : plan_(plan), output_(output), client_(client), progress_(progress) {
    outcome_.errors.resize(plan.steps.size());
    outcome_.shared_input = std::ranges::all_of(plan.Shards(), [&](const Shard* shard) {
      return client.Shares({.file = &shard->file, .modified_ns = shard->modified_ns}, false);
    });
    // No other file can have this one's path, which has a random part.
    outcome_.shared_output =
        output != nullptr && client.Shares({.file = output->files().data()}, true);
  }

  absl::StatusOr<Outcome> Run() {
    // Either side's failure stops the other.
    const auto side = [this](absl::Status (Pipeline::*work)()) {
      const absl::Status status = (this->*work)();
      return !status.ok() && !failed_.exchange(true) ? status : absl::OkStatus();
    };
    std::future<absl::Status> copying = std::async(std::launch::async, side, &Pipeline::CopyAll);
    absl::Status status = side(&Pipeline::CastAll);
    status.Update(copying.get());
    QD_RETURN_IF_ERROR(status);
    return outcome_;
  }

 private:
  absl::Status Report(int64_t bytes) const {
    return failed_ ? absl::CancelledError() : progress_(bytes);
  }

  Place Input(const SourceTensor& tensor) const {
    return {InFile{&tensor.shard->file, tensor->offset, outcome_.shared_input,
                   tensor.shard->modified_ns}};
  }

  absl::Status CopyPiece(const Step& step, int64_t offset) const {
    const SourceTensor& tensor = step.inputs[kValues];
    const int64_t bytes = std::min(kCopyBytes, tensor->bytes - offset);
    thread_local std::vector<uint8_t> buffer(kCopyBytes);
    QD_RETURN_IF_ERROR(tensor.shard->file.Read(tensor->offset + offset, bytes, buffer.data()));
    // A buffer such as a mask may hold infinities, but nothing in a sound model holds a NaN.
    const std::optional<DType> dtype = WideType(tensor->dtype);
    if (plan_.weights && dtype &&
        AmaxBits(*dtype, buffer.data(), bytes / SizeOf(*dtype)) > kInfinityBits)
      return Invalid("tensor ", step.name, " holds a NaN");
    const InFile to = output_->Find(step.outputs[kValues]);
    QD_RETURN_IF_ERROR(to.file->Write(to.offset + offset, bytes, buffer.data()));
    return Report(bytes);
  }

  absl::Status CopyAll() {
    std::vector<std::pair<int64_t, const Step*>> pieces;
    for (const Step& step : plan_.steps) {
      for (int64_t offset = 0; !step.cast && offset < step.InputBytes(); offset += kCopyBytes)
        pieces.emplace_back(offset, &step);
    }
    // By offset, so that large tensors, which are in different files, are written side by side.
    std::ranges::sort(pieces);
    return ThreadPool(4).ForUntilError(std::ssize(pieces), [&](int64_t i) {
      return CopyPiece(*pieces[i].second, pieces[i].first);
    });
  }

  // Daemons take and give FP8 scales as F32. Ones that are stored otherwise pass through these.
  struct Scales {
    std::vector<float> in, out;
  };

  // A job with its inputs placed.
  absl::StatusOr<Job> Reading(const Step& step, const Cast& cast, Scales& scales) const {
    Job job{.name = "tensor " + step.name, .cast = cast, .refuse_nonfinite = plan_.weights};
    if (step.source) job.source = std::make_shared<Job>(job.name, *step.source);
    Job& reader = job.source ? *job.source : job;
    for (const Part part : kParts) {
      if (step.inputs[part]) reader.places[part] = Input(step.inputs[part]);
    }
    if (step.inputs[kScale] && step.inputs[kScale]->bytes != reader.cast.ExtentOf(kScale).bytes()) {
      QD_ASSIGN_OR_RETURN(scales.in, step.inputs[kScale].ReadFloats());
      reader.places[kScale] = {InMemory{scales.in.data()}};
    }
    return job;
  }

  void PlaceOutputs(const Step& step, Scales& scales, Job& job) const {
    for (const Part part : kParts) {
      if (!job.cast.Writes(part)) continue;
      if (step.outputs[part].bytes != job.cast.ExtentOf(part).bytes()) {
        scales.out.resize(job.cast.ExtentOf(part).bytes() / sizeof(float));
        job.places[part] = {InMemory{scales.out.data()}};
        continue;
      }
      InFile file = output_->Find(step.outputs[part]);
      file.shared = outcome_.shared_output;
      job.places[part] = {file};
      job.group = output_->FileOf(step.outputs[part]);
    }
  }

  // Gives each step that needs one the amax of its fused set, or else its own.
  absl::StatusOr<std::map<const Step*, float>> FindAmaxes() const {
    std::vector<Job> jobs;
    std::vector<const Step*> steps;
    std::deque<Scales> scales;
    for (const Step& step : plan_.steps) {
      if (!UsesAmax(step)) continue;
      QD_ASSIGN_OR_RETURN(
          jobs.emplace_back(),
          Reading(step, {step.cast->AmaxKernel(), step.cast->window}, scales.emplace_back()));
      steps.push_back(&step);
    }
    QD_RETURN_IF_ERROR(client_.Run(jobs, [this](int64_t bytes) { return Report(bytes); }));
    std::map<std::string_view, float> of_set;
    for (size_t i = 0; i < steps.size(); ++i)
      of_set[steps[i]->fused_set] = std::max(of_set[steps[i]->fused_set], jobs[i].amax);
    std::map<const Step*, float> amaxes;
    for (size_t i = 0; i < steps.size(); ++i)
      amaxes[steps[i]] = steps[i]->fused_set.empty() ? jobs[i].amax : of_set[steps[i]->fused_set];
    return amaxes;
  }

  absl::Status Conclude(size_t index, const Job& job, const Scales& scales) {
    const Step& step = plan_.steps[index];
    outcome_.errors[index] = job.error;
    if (job.nonfinite) outcome_.nonfinite.push_back(step.name);
    if (!scales.out.empty())
      QD_RETURN_IF_ERROR(output_->WriteFloats(step.outputs[kScale], scales.out));
    if (output_ == nullptr || step.global_scale.dtype.empty()) return absl::OkStatus();
    const float stored = step.global_scale_divides ? 1 / job.global_scale : job.global_scale;
    return output_->WriteFloats(step.global_scale, {&stored, 1});
  }

  absl::Status CastAll() {
    QD_ASSIGN_OR_RETURN(const auto amaxes, FindAmaxes());
    std::vector<Job> jobs;
    std::vector<size_t> indices;
    std::vector<Scales> scales(plan_.steps.size());
    for (size_t i = 0; i < plan_.steps.size(); ++i) {
      const Step& step = plan_.steps[i];
      if (!step.cast) continue;
      Cast cast = *step.cast;
      if (UsesAmax(step)) cast.options.amax = amaxes.at(&step);
      QD_ASSIGN_OR_RETURN(Job job, Reading(step, cast, scales[i]));
      if (output_ == nullptr) {
        job.measuring = Measuring::kOnly;
      } else {
        job.measuring = plan_.weights && step.Quantizes() ? Measuring::kAlso : Measuring::kOff;
        PlaceOutputs(step, scales[i], job);
      }
      jobs.push_back(std::move(job));
      indices.push_back(i);
    }
    QD_RETURN_IF_ERROR(client_.Run(jobs, [this](int64_t bytes) { return Report(bytes); }));
    for (size_t i = 0; i < jobs.size(); ++i)
      QD_RETURN_IF_ERROR(Conclude(indices[i], jobs[i], scales[indices[i]]));
    return absl::OkStatus();
  }

  const Plan& plan_;
  const OutputFiles* output_;
  const Client& client_;
  const Client::Progress& progress_;
  std::atomic<bool> failed_ = false;
  Outcome outcome_;
};

absl::Status CheckUnchanged(const Model& source) {
  for (const auto& shard : source.shards) {
    QD_ASSIGN_OR_RETURN(const struct stat status, shard->file.Stat());
    if (ModifiedNs(status) != shard->modified_ns)
      return absl::AbortedError(
          absl::StrCat(shard->file.path().native(), " changed while it was read"));
  }
  return absl::OkStatus();
}

}  // namespace

int64_t WorkBytes(const Plan& plan) {
  int64_t bytes = 0;
  for (const Step& step : plan.steps)
    bytes += step.cast ? step.cast->ExtentOf(kValues).bytes() * (UsesAmax(step) ? 2 : 1)
                       : step.InputBytes();
  return bytes;
}

absl::StatusOr<Outcome> RunPlan(const Plan& plan, const Model& source,
                                const std::filesystem::path& folder, const Client& client,
                                const Client::Progress& progress) {
  QD_ASSIGN_OR_RETURN(const OutputFiles output, OutputFiles::Create(plan, folder));
  QD_ASSIGN_OR_RETURN(Outcome outcome, Pipeline(plan, &output, client, progress).Run());
  QD_RETURN_IF_ERROR(CheckUnchanged(source));
  QD_RETURN_IF_ERROR(output.Complete(plan, source));
  return outcome;
}

absl::StatusOr<std::vector<CastError>> MeasurePlan(const Plan& plan, const Client& client,
                                                   const Client::Progress& progress) {
  QD_ASSIGN_OR_RETURN(Outcome outcome, Pipeline(plan, nullptr, client, progress).Run());
  return std::move(outcome.errors);
}

}  // namespace quantd
