#include "client/checkpoint/output/sample.h"

#include <unistd.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

constexpr int64_t kSampleValues = 1 << 19;
// No format's scales span more rows.
constexpr int64_t kRowStep = 128;

void Shorten(Cast& cast, int64_t rows) { cast.window = Window::Whole(rows, cast.window.columns); }

// Leaves a step whole unless its outputs are matrices that start with its first rows.
void KeepFirstRows(Step& step) {
  if (step.cast() == nullptr) return;
  const Window& window = step.cast()->window;
  const int64_t rows =
      CeilDiv(kSampleValues, std::max<int64_t>(window.columns, 1) * kRowStep) * kRowStep;
  if (rows >= window.rows) return;
  if (auto* dequantize = std::get_if<Dequantize>(&step.action)) {
    TensorEntry& to = dequantize->to.tensor;
    if (to.shape.size() != 2) return;
    to = Entry(to.name, to.dtype, {rows, to.shape[1]});
    return Shorten(dequantize->from.cast, rows);
  }
  auto& quantize = std::get<Quantize>(step.action);
  const auto* wide = std::get_if<WideInput>(&quantize.from);
  if (quantize.to[kData].shape.size() != 2 ||
      (wide != nullptr && wide->layout.transposed_rows != 0))
    return;
  Shorten(quantize.cast, rows);
  if (wide == nullptr) Shorten(std::get<QuantizedInput>(quantize.from).cast, rows);
  for (const Part part : {kData, kScale}) {
    TensorEntry& to = quantize.to[part];
    if (to.shape.size() == 2)
      to = Entry(to.name, to.dtype, {quantize.cast.ExtentOf(part).rows, to.shape[1]});
  }
}

absl::StatusOr<bool> SameBytes(const InFile& one, const InFile& other, int64_t bytes) {
  constexpr int64_t kPiece = 1 << 20;
  std::string first, second;
  for (int64_t done = 0; done < bytes && first == second; done += kPiece) {
    const int64_t size = std::min(kPiece, bytes - done);
    first.resize(size);
    second.resize(size);
    QD_RETURN_IF_ERROR(one.file->Read(one.offset + done, size, first.data()));
    QD_RETURN_IF_ERROR(other.file->Read(other.offset + done, size, second.data()));
  }
  return first == second;
}

absl::StatusOr<bool> SourceIsOlder(const Plan& plan, const File& file) {
  QD_ASSIGN_OR_RETURN(const struct stat written, file.Stat());
  for (const Shard* shard : plan.Shards()) {
    QD_ASSIGN_OR_RETURN(const struct stat source, shard->file.Stat());
    // A copy may keep the time of modification, but not this one.
    if (source.st_ctim.tv_sec >= written.st_mtim.tv_sec) return false;
  }
  return true;
}

}  // namespace

bool HasHeader(const std::filesystem::path& path, std::string_view header) {
  const absl::StatusOr<File> file = File::OpenToRead(path);
  std::string start(header.size(), '\0');
  return file.ok() && file->Read(0, std::ssize(start), start.data()).ok() && start == header;
}

absl::StatusOr<bool> MatchesSample(const std::filesystem::path& path, const Plan& plan,
                                   std::span<const Step> steps, const Pipeline& pipeline,
                                   const std::filesystem::path& scratch) {
  QD_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  const absl::StatusOr<Header> header = ReadHeader(file);
  if (!header.ok()) return false;
  QD_ASSIGN_OR_RETURN(const bool older, SourceIsOlder(plan, file));
  QD_ASSIGN_OR_RETURN(const auto amaxes, pipeline.FindAmaxes(steps));
  std::vector<Step> samples;
  for (const Step& step : steps) {
    Step& sample = samples.emplace_back(step);
    if (amaxes.contains(&step))
      std::get<Quantize>(sample.action).cast.options.amax = amaxes.at(&step);
    if (older && plan.weights) KeepFirstRows(sample);
  }
  const absl::Cleanup discard = [&] { unlink(scratch.c_str()); };
  QD_ASSIGN_OR_RETURN(const OutputFile output, OutputFile::Create(scratch, plan, samples));
  QD_RETURN_IF_ERROR(pipeline.Write(samples, output, false).status());
  std::map<std::string_view, int64_t> offsets;
  for (const TensorEntry& tensor : header->tensors) offsets[tensor.name] = tensor.offset;
  for (const Step& sample : samples) {
    for (const TensorEntry& tensor : sample.Written()) {
      QD_ASSIGN_OR_RETURN(
          const bool same,
          SameBytes(output.Find(tensor), {&file, offsets.at(tensor.name)}, tensor.bytes));
      if (!same) return false;
    }
  }
  return true;
}

}  // namespace quantd
