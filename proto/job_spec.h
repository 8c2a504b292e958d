// Checks a JobSpec, and turns it back into a command. Both go by the proto's fields, so a new field
// needs nothing here.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "quantd/v1/job.pb.h"

namespace quantd {

// As "--min-sqnr". Empty for a field that is an argument of its command.
std::string FlagOf(const google::protobuf::FieldDescriptor& field);

// Refuses an empty value, a number that is out of range, and flags that do not go together. It
// opens nothing.
absl::Status CheckSpec(const v1::JobSpec& spec);

// These take a command's own message, such as a QuantizeSpec. A shell takes the result as it is.
std::string CommandOf(const google::protobuf::Message& command);
std::string FlagsOf(const google::protobuf::Message& command);

// As a shell takes it.
std::string Quoted(std::string_view argument);

// From "500MB" or "2GiB". Errors name `flag`.
absl::StatusOr<int64_t> ParseSize(std::string_view flag, std::string_view text);

}  // namespace quantd
