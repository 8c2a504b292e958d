// Checks a JobSpec, and turns it back into a command. Both go by the proto's fields, so a new field
// needs nothing here unless it names a place.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "quantd/v1/job.pb.h"

namespace quantd {

// As "--min-sqnr". Empty for a field that is an argument of its command.
std::string FlagOf(const google::protobuf::FieldDescriptor& field);

// Refuses an empty value, a number that is out of range, and flags that do not go together. It
// opens nothing.
absl::Status CheckSpec(const v1::JobSpec& spec);

// A field that names a place.
struct SpecPath {
  std::string text;
  bool is_output = false;
};
std::vector<SpecPath> PathsOf(const v1::JobSpec& spec);

// The message of the spec's command, such as a QuantizeSpec. The spec must have passed CheckSpec.
const google::protobuf::Message& CommandIn(const v1::JobSpec& spec);
// As "quantize".
std::string CommandName(const v1::JobSpec& spec);

// As "running" and "write".
std::string WordFor(v1::Job::State state);
std::string WordFor(v1::JobStage::Kind stage);

// These take a command's own message, such as a QuantizeSpec. A shell takes the result as it is.
std::string CommandOf(const google::protobuf::Message& command);
std::string FlagsOf(const google::protobuf::Message& command);

// As a shell takes it.
std::string Quoted(std::string_view argument);

// From "500MB" or "2GiB". Errors name `flag`.
absl::StatusOr<int64_t> ParseSize(std::string_view flag, std::string_view text);

}  // namespace quantd
