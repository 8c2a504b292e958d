#include "server/rpc/parse.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "grpcpp/support/proto_buffer_reader.h"

namespace quantd {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// More than an item has with every buffer and option set, besides its shape.
constexpr int64_t kFieldsOfItem = 96;

absl::Status Malformed() { return Invalid("the request is not a protobuf message of its type"); }

// Steps over a message's fields, and keeps none of them.
class FieldCounter {
 public:
  FieldCounter(grpc::ByteBuffer& bytes, const Limits& limits)
      : reader_(&bytes),
        input_(&reader_),
        max_items_(limits.max_items),
        // A benchmark's cases are no items, so a low --max-items must not limit them.
        max_fields_(std::max(limits.max_items, Limits().max_items) *
                    (kFieldsOfItem + limits.max_rank)) {}

  absl::Status Count(const Descriptor& type) {
    while (const uint32_t tag = input_.ReadTag()) {
      QD_RETURN_IF_ERROR(CountField());
      uint64_t number = 0;
      const uint32_t wire_type = tag % 8;
      if (wire_type == kDelimited) {
        QD_RETURN_IF_ERROR(CountDelimited(type.FindFieldByNumber(static_cast<int>(tag / 8))));
      } else if (!(wire_type == kVarint && input_.ReadVarint64(&number)) &&
                 !(wire_type == kFixed64 && input_.Skip(8)) &&
                 !(wire_type == kFixed32 && input_.Skip(4))) {
        return Malformed();
      }
    }
    return input_.ConsumedEntireMessage() ? absl::OkStatus() : Malformed();
  }

 private:
  absl::Status CountField() {
    if (++fields_ <= max_fields_) return absl::OkStatus();
    return Invalid("the request has over ", max_fields_,
                   " fields, more than --max-items and --max-rank allow for");
  }

  // `field` is null if it is unknown. No message of the contract holds its own type.
  absl::Status CountDelimited(const FieldDescriptor* field) {
    int length = 0;
    if (!input_.ReadVarintSizeAsInt(&length)) return Malformed();
    if (field == nullptr || (field->message_type() == nullptr && !field->is_packable()))
      return input_.Skip(length) ? absl::OkStatus() : Malformed();
    if (field->name() == "items" && ++items_ > max_items_)
      return Invalid("the request has more items than the limit of ", max_items_, " (--max-items)");
    const auto outer = input_.PushLimit(length);
    if (field->message_type() != nullptr) QD_RETURN_IF_ERROR(Count(*field->message_type()));
    // The one packed field of a request is a shape.
    for (uint64_t size = 0; input_.BytesUntilLimit() > 0;) {
      QD_RETURN_IF_ERROR(input_.ReadVarint64(&size) ? CountField() : Malformed());
    }
    input_.PopLimit(outer);
    return absl::OkStatus();
  }

  grpc::ProtoBufferReader reader_;
  google::protobuf::io::CodedInputStream input_;
  const int64_t max_items_, max_fields_;
  int64_t items_ = 0, fields_ = 0;
};

}  // namespace

absl::Status ParseRequest(grpc::ByteBuffer& bytes, const Limits& limits,
                          google::protobuf::Message& request) {
  const absl::Cleanup release = [&] { bytes.Clear(); };
  if (!bytes.Valid()) return absl::CancelledError("the call ended before its request arrived");
  QD_RETURN_IF_ERROR(FieldCounter(bytes, limits).Count(*request.GetDescriptor()));
  grpc::ProtoBufferReader reader(&bytes);
  return request.ParseFromZeroCopyStream(&reader) ? absl::OkStatus() : Malformed();
}

}  // namespace quantd
