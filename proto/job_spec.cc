#include "proto/job_spec.h"

#include <array>
#include <charconv>
#include <cmath>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "re2/re2.h"

namespace quantd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr int64_t kMostRanks = 1024, kMostTokens = 1 << 26;

// With the fewest digits that give it back.
std::string Shortest(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

// None if it is not given. A flag that takes no value has "true".
std::vector<std::string> ValuesOf(const Message& command, const FieldDescriptor& field) {
  const google::protobuf::Reflection& values = *command.GetReflection();
  if (field.is_repeated()) {
    const auto each = values.GetRepeatedFieldRef<std::string>(command, &field);
    return {each.begin(), each.end()};
  }
  if (!FlagOf(field).empty() && !values.HasField(command, &field)) return {};
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return {"true"};
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return {Shortest(values.GetDouble(command, &field))};
    case FieldDescriptor::CPPTYPE_INT64:
      return {absl::StrCat(values.GetInt64(command, &field))};
    case FieldDescriptor::CPPTYPE_UINT64:
      return {absl::StrCat(values.GetUInt64(command, &field))};
    default:
      return {values.GetString(command, &field)};
  }
}

std::vector<const FieldDescriptor*> FieldsOf(const Message& command) {
  std::vector<const FieldDescriptor*> fields(command.GetDescriptor()->field_count());
  for (int i = 0; auto& field : fields) field = command.GetDescriptor()->field(i++);
  return fields;
}

absl::Status CheckValues(const Message& command) {
  if (!command.GetReflection()->GetUnknownFields(command).empty())
    return Invalid("the job has a field that this release of quantd does not know");
  for (const FieldDescriptor* field : FieldsOf(command)) {
    const std::string flag = FlagOf(*field);
    const std::string name = flag.empty() ? absl::StrCat("the ", field->name()) : flag;
    for (const std::string& value : ValuesOf(command, *field)) {
      if (absl::StripAsciiWhitespace(value).empty()) return Invalid(name, " has an empty value");
      if (value.find('\0') != std::string::npos) return Invalid(name, " holds a NUL character");
      if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE &&
          !std::isfinite(command.GetReflection()->GetDouble(command, field)))
        return Invalid(name, " must be a number, not ", value);
    }
  }
  return absl::OkStatus();
}

template <class Spec>
absl::Status CheckRanges(const Spec& spec) {
  QD_RETURN_IF_ERROR(CheckValues(spec));
  // Git has no such name, and `hf` makes a path in its cache of it.
  if (RE2::PartialMatch(spec.revision(), R"(^/|\.\.)"))
    return Invalid("--revision takes a branch, a tag or a commit, not ", spec.revision());
  if constexpr (requires { spec.tp(); }) {
    if (spec.has_tp() && (spec.tp() < 1 || spec.tp() > kMostRanks))
      return Invalid("--tp must be from 1 to ", kMostRanks, ", not ", spec.tp());
  }
  if constexpr (requires { spec.tokens(); }) {
    if (spec.has_tokens() && (spec.tokens() < 2 || spec.tokens() > kMostTokens))
      return Invalid("--tokens must be from 2 to ", kMostTokens, ", not ", spec.tokens());
    if (!spec.has_text() && (spec.has_split() || spec.has_subset() || spec.has_column()))
      return Invalid("--split, --subset and --column each need --text");
  }
  return absl::OkStatus();
}

absl::Status CheckQuantize(const v1::QuantizeSpec& spec) {
  QD_RETURN_IF_ERROR(CheckRanges(spec));
  if (spec.has_min_sqnr() && spec.dry_run()) return Invalid("--min-sqnr excludes --dry-run");
  if (spec.has_errors() && !spec.has_size()) return Invalid("--errors needs --size");
  if (spec.has_size() && spec.has_min_sqnr()) return Invalid("--size excludes --min-sqnr");
  if (spec.has_size() && spec.no_backward())
    return Invalid("--size excludes --no-backward, since it chooses by gradients");
  if (spec.has_size() && spec.has_shard() && (spec.has_errors() || !spec.has_statistics())) {
    return Invalid(
        "parts must make the very same choices, so give each --statistics and no --errors; a file "
        "that --errors wrote serves as --statistics");
  }
  if (!spec.calibrate() && (!spec.has_size() || spec.has_statistics())) {
    if (spec.no_backward()) return Invalid("--no-backward needs --calibrate");
    if (!spec.has_text() && !spec.has_tokens() && !spec.trust_remote_code())
      return absl::OkStatus();
    return Invalid("--text, --tokens and --trust-remote-code each ",
                   spec.has_size() ? "exclude --statistics" : "need --calibrate");
  }
  if (spec.has_statistics()) return Invalid("--calibrate excludes --statistics");
  if (!spec.has_shard()) return absl::OkStatus();
  return Invalid(
      "--calibrate excludes --shard, since parts must have the very same statistics; run "
      "`quantctl calibrate` first, and give each part --statistics");
}

}  // namespace

std::string FlagOf(const FieldDescriptor& field) {
  if (!field.has_presence() && !field.is_repeated() &&
      field.cpp_type() != FieldDescriptor::CPPTYPE_BOOL)
    return "";
  if (field.name() == "loaders") return "--for";
  if (field.name() == "gpus") return "--gpu";
  if (field.name() == "settings") return "--set";
  return "--" + absl::StrReplaceAll(field.name(), {{"_", "-"}});
}

absl::Status CheckSpec(const v1::JobSpec& spec) {
  switch (spec.command_case()) {
    case v1::JobSpec::kQuantize:
      return CheckQuantize(spec.quantize());
    case v1::JobSpec::kDequantize:
      return CheckRanges(spec.dequantize());
    case v1::JobSpec::kVerify:
      return CheckRanges(spec.verify());
    case v1::JobSpec::kCalibrate:
      return CheckRanges(spec.calibrate());
    case v1::JobSpec::kEvaluate:
      if (!spec.evaluate().has_against()) return Invalid("--against is required");
      if (spec.evaluate().max_kl() < 0)
        return Invalid("--max-kl must be a number, and not negative");
      return CheckRanges(spec.evaluate());
    case v1::JobSpec::kCast:
      return spec.cast().has_format() ? CheckRanges(spec.cast()) : Invalid("--format is required");
    case v1::JobSpec::COMMAND_NOT_SET:
      break;
  }
  return Invalid("the job has no command that this release of quantd knows");
}

const Message& CommandIn(const v1::JobSpec& spec) {
  return v1::JobSpec::GetReflection()->GetMessage(
      spec, v1::JobSpec::descriptor()->FindFieldByNumber(spec.command_case()));
}

std::string CommandName(const v1::JobSpec& spec) {
  const FieldDescriptor* field = v1::JobSpec::descriptor()->FindFieldByNumber(spec.command_case());
  return field == nullptr ? "unknown" : std::string(field->name());
}

std::string WordFor(v1::Job::State state) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::Job::State_Name(state), "STATE_"));
}

std::string WordFor(v1::JobStage::Kind stage) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::JobStage::Kind_Name(stage), "KIND_"));
}

std::vector<SpecPath> PathsOf(const v1::JobSpec& spec) {
  if (spec.command_case() == v1::JobSpec::COMMAND_NOT_SET) return {};
  const Message& command = CommandIn(spec);
  std::vector<SpecPath> paths;
  for (const std::string_view name : {"source", "checkpoint", "against", "text", "statistics",
                                      "destination", "report", "errors"}) {
    const FieldDescriptor* field = command.GetDescriptor()->FindFieldByName(name);
    if (field == nullptr) continue;
    const bool is_output = name == "destination" || name == "report" || name == "errors" ||
                           (name == "statistics" && spec.has_calibrate());
    for (const std::string& text : ValuesOf(command, *field)) paths.push_back({text, is_output});
  }
  return paths;
}

std::string FlagsOf(const Message& command) {
  std::vector<std::string> words;
  for (const FieldDescriptor* field : FieldsOf(command)) {
    const std::string flag = FlagOf(*field);
    if (flag.empty()) continue;
    for (const std::string& value : ValuesOf(command, *field)) {
      words.push_back(field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL
                          ? flag
                          : absl::StrCat(flag, value.starts_with('-') ? "=" : " ", Quoted(value)));
    }
  }
  return absl::StrJoin(words, " ");
}

std::string CommandOf(const Message& command) {
  std::string text = "quantctl " + absl::AsciiStrToLower(
                                       absl::StripSuffix(command.GetDescriptor()->name(), "Spec"));
  for (const FieldDescriptor* field : FieldsOf(command)) {
    if (!FlagOf(*field).empty()) continue;
    const std::string path = ValuesOf(command, *field)[0];
    absl::StrAppend(&text, " ", Quoted(path.starts_with('-') ? "./" + path : path));
  }
  const std::string flags = FlagsOf(command);
  return flags.empty() ? text : absl::StrCat(text, " ", flags);
}

std::string Quoted(std::string_view argument) {
  if (RE2::FullMatch(argument, R"([\w@%+=:,./-]+)")) return std::string(argument);
  return absl::StrCat("'", absl::StrReplaceAll(argument, {{"'", R"('\'')"}}), "'");
}

absl::StatusOr<int64_t> ParseSize(std::string_view flag, std::string_view text) {
  constexpr std::string_view kUnits = "kmgtp";
  double bytes = 0;
  std::string unit, binary;
  if (RE2::FullMatch(absl::AsciiStrToLower(text), R"(\s*(\d+(?:\.\d+)?)\s*(?:([kmgtp])(i?))?b?\s*)",
                     &bytes, &unit, &binary) &&
      !unit.empty())
    bytes *= std::pow(binary.empty() ? 1000 : 1024, kUnits.find(unit) + 1);
  if (bytes >= 1 && bytes < 0x1p62) return static_cast<int64_t>(bytes);
  return Invalid(flag, " takes a size, as 500MB or 2GiB, not \"", text, "\"");
}

}  // namespace quantd
