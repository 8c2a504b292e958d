// One window of a job, as an item on the wire.
#pragma once

#include "absl/status/status.h"
#include "client/job.h"
#include "quantd/v1/quantd.pb.h"

namespace quantd {

class Connection;

v1::DataType ToWire(DType dtype);
v1::Orientation ToWire(Orientation orientation);
v1::ScaleLayout ToWire(ScaleLayout layout);

// What a slab adds to its job's results.
struct SlabResult {
  uint32_t amax = 0, transposed_amax = 0;
  float global_scale = 0, transposed_global_scale = 0;
  bool nonfinite = false;
  CastError error;
};

// Whether the part's bytes go in messages.
bool Travels(const Place& place);

struct Slab {
  Job* job = nullptr;
  // The job's, narrowed to the window.
  Cast cast;
  bool checksums = false;
  SlabResult result;
  // The daemon that holds the job's regions, if it has any.
  const Connection* home = nullptr;
  // If not zero, the daemon finds the amax of the slabs that have this, which go in one call.
  uint32_t amax_set = 0;

  // These read the inputs that travel.
  absl::Status Fill(v1::QuantizeItem& item) const;
  absl::Status Fill(v1::DequantizeItem& item) const;
  absl::Status Fill(v1::AmaxItem& item) const;

  // These write the outputs that travel.
  absl::Status Take(const v1::QuantizeResult& reply);
  absl::Status Take(const v1::DequantizeResult& reply);
  absl::Status Take(const v1::AmaxResult& reply);

  // Does an amax slab here, which is cheaper than sending its bytes.
  absl::Status FindAmax();

 private:
  absl::Status FillInput(v1::Tensor& tensor) const;
  absl::Status FillFusedOp(v1::Tensor& tensor) const;
  absl::Status FillBuffer(Part part, v1::Buffer& buffer) const;
  absl::StatusOr<absl::Cord> Read(Part part) const;
  absl::Status Write(Part part, const absl::Cord& content) const;
  int64_t Pitch(Part part) const;
  int64_t Offset(Part part) const;
};

}  // namespace quantd
