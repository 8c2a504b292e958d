// Checked work on its way to a device. Nothing here knows gRPC or protobuf.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "kernels/cast.h"
#include "kernels/device.h"

namespace quantd {

// Bytes that only pass from one kernel to the next, or that nobody wants.
struct Scratch {};

struct MessageBytes {
  absl::Cord content;
  // What the client says that an input's is.
  std::optional<uint64_t> checksum;
};

struct RegionBytes {
  // Keeps the region mapped, also after its release.
  Memory mapping;
  int64_t offset = 0;
};

struct FileBytes {
  std::string path;
  int64_t offset = 0;
  std::optional<int64_t> modified_ns;
};

// Statistics as they came. What the kernels read is derived from them.
struct StatisticsBytes {
  absl::Cord mean_squares, low_rank;
  std::optional<uint64_t> checksum;
  // The columns that share a scale.
  int64_t block = 1;
};

// Where one part of a cast is.
struct Buffer {
  std::variant<Scratch, MessageBytes, RegionBytes, FileBytes, StatisticsBytes> location;
  Extent extent;
  int64_t pitch = 0;
  bool output = false;
  // If a file holds the transpose, the size of an element. `pitch` is then that of the stored rows.
  int64_t transposed_element = 0;
  // If it has bytes, kernels find the buffer there, and not in their batch's own memory.
  Memory retained;

  template <class Location>
  bool is() const {
    return std::holds_alternative<Location>(location);
  }
  // Whether it passes through host memory.
  bool staged() const { return !is<Scratch>() && !is<RegionBytes>(); }
  // As its location holds it.
  Extent stored() const {
    if (transposed_element == 0) return extent;
    return {extent.row_bytes / transposed_element, extent.rows * transposed_element};
  }
  // From the first byte to the last.
  int64_t span() const {
    return extent.bytes() == 0 ? 0 : (stored().rows - 1) * pitch + stored().row_bytes;
  }
};

enum class Measure : uint8_t {
  kNothing,
  kAfterCast,
  // The cast is not run: its codes and its values are both inputs.
  kInsteadOfCast,
};

struct Item {
  Cast cast;
  PerPart<Buffer> buffers;
  // Makes the cast's values, if the input is quantized. Its own buffers are its data and scale.
  std::optional<Cast> source;
  Buffer source_data, source_scale;
  Measure measure = Measure::kNothing;
  bool want_checksum = false;
  // The index of the device that must run it, if any must; afterwards, of the one that did.
  std::optional<size_t> device;
  // The engine chose its device, and may choose another if that one is lost.
  bool movable = false;
  // If not zero, the items of its request that have the same are cast under one amax.
  uint32_t amax_set = 0;
  // Its values are left in `retained`, if the device has room.
  bool retain = false;

  absl::Status status;
  TaskResult result{};

  template <class Self, class Visitor>
  static void ForEachBuffer(Self& item, const Visitor& visit) {
    for (auto& buffer : item.buffers) visit(buffer);
    visit(item.source_data);
    visit(item.source_scale);
  }

  // The bytes that pass through host memory.
  int64_t StagedBytes() const;
  // Those, and the device memory that the item needs besides.
  int64_t HeldBytes() const;
  // For the restored values, if the error is measured.
  int64_t MeasureBytes() const;
  bool UsesFiles() const;
};

// The items of one call. Those whose status is not ok are passed over.
struct Request {
  std::vector<Item> items;
  // Requests that have the same are one client's, and get one share of a device.
  std::string client;
  // Not ok, and never ok again, once the caller has gone or its deadline has passed. Called from
  // any thread.
  std::function<absl::Status()> wanted;
  // Called once, from any thread, when every item has its status. It may destroy the request.
  std::function<void()> done;
  std::atomic<int64_t> unfinished = 0;

  void Finish(int64_t count) {
    if (unfinished.fetch_sub(count) == count) std::exchange(done, nullptr)();
  }
};

}  // namespace quantd
