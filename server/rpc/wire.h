// Turns the items of a request into checked work, and finished work into results. Every size,
// offset and option that a client sends is checked here, before anything is launched.
#pragma once

#include "absl/status/statusor.h"
#include "quantd/v1/quantd.pb.h"
#include "server/benchmark/runner.h"
#include "server/engine/limits.h"
#include "server/engine/regions.h"
#include "server/engine/work.h"

namespace quantd {

absl::Status UnknownField(const google::protobuf::UnknownFieldSet& unknown, std::string_view type);

// A field from a newer contract could change what the caller wants, so it is never passed over.
template <class... Messages>
absl::Status CheckKnown(const Messages&... messages) {
  absl::Status status;
  ((messages.unknown_fields().empty()
        ? void()
        : status.Update(UnknownField(messages.unknown_fields(), messages.GetTypeName()))),
   ...);
  return status;
}

struct DecodeContext {
  const Limits& limits;
  // Null if the call did not come over a Unix socket.
  const RegionTable* regions;
  // Not ok if the caller may name no file.
  absl::Status files;
};

// `item.device` may be set beforehand, and its regions must then be on that device.
absl::Status Decode(const v1::QuantizeItem& message, const DecodeContext& context, Item& item);
absl::Status Decode(const v1::DequantizeItem& message, const DecodeContext& context, Item& item);
absl::Status Decode(const v1::AmaxItem& message, const DecodeContext& context, Item& item);
absl::StatusOr<std::vector<Cast>> Decode(const v1::BenchmarkCase& message, const Limits& limits);

// For items that succeeded.
void Encode(Item& item, v1::QuantizeResult& result);
void Encode(Item& item, v1::DequantizeResult& result);
void Encode(Item& item, v1::AmaxResult& result);
void Encode(const BenchmarkResult& result, v1::BenchmarkResponse& response);
void Encode(const absl::Status& status, v1::ItemError& error);

}  // namespace quantd
