#include "client/checkpoint/fit/error_table.h"

#include "base/status_macros.h"
#include "kernels/names.h"

namespace quantd {
namespace {

constexpr char kErrorsKey[] = "quantd.errors";
constexpr int kErrorsVersion = 1;
// Any sum of errors is then finite.
constexpr double kLargestError = 1e100;

absl::StatusOr<ErrorTable> Parse(std::string_view text) {
  QD_ASSIGN_OR_RETURN(const Json json, ParseJsonObject(text));
  if (Member(json, "version") != kErrorsVersion) {
    return Invalid("its errors are of version ", Member(json, "version").dump(),
                   ", and this quantctl reads version ", kErrorsVersion);
  }
  ErrorTable table;
  for (const auto& [module, errors] : Member(json, "layers").items()) {
    if (!errors.is_object()) return Invalid("its errors for ", module, " are not by format");
    for (const auto& [format, error] : errors.items()) {
      if (!error.is_number() || error < 0 || error > kLargestError)
        return Invalid("its error for ", module, " in ", format, " is ", error.dump());
      table.layers[module][format] = error;
    }
  }
  return table;
}

}  // namespace

const std::vector<Scheme>& Candidates() {
  static const std::vector<Scheme> all = [] {
    std::vector<Scheme> schemes;
    for (const Format format : DefaultFormats()) {
      if (format->integer || format.is<NvFp4>())
        schemes.push_back({FindFormat(absl::StrCat(format->name, ":search")).value_or(format)});
    }
    return schemes;
  }();
  return all;
}

absl::StatusOr<ErrorTable> ErrorTable::In(const Statistics& statistics) {
  const Shard& file = statistics.file();
  const auto text = file.header.metadata.find(kErrorsKey);
  if (text == file.header.metadata.end()) return ErrorTable();
  return About(file.file.path().native(), Parse(text->second));
}

absl::StatusOr<File> ErrorTable::FileWith(const Statistics& statistics) const {
  const Shard& from = statistics.file();
  Header header = from.header;
  header.metadata[kErrorsKey] = Json{{"version", kErrorsVersion}, {"layers", layers}}.dump();
  const std::string start = LayOut(header);
  QD_ASSIGN_OR_RETURN(File file, File::CreateTemporary());
  QD_RETURN_IF_ERROR(file.Write(0, std::ssize(start), start.data()));
  std::map<std::string_view, int64_t> offsets;
  for (const TensorEntry& tensor : from.header.tensors) offsets[tensor.name] = tensor.offset;
  for (const TensorEntry& tensor : header.tensors) {
    std::string bytes(tensor.bytes, 0);
    QD_RETURN_IF_ERROR(from.file.Read(offsets[tensor.name], tensor.bytes, bytes.data()));
    QD_RETURN_IF_ERROR(file.Write(tensor.offset, tensor.bytes, bytes.data()));
  }
  return file;
}

}  // namespace quantd
