// One tensor's cast, wherever its bytes are.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "kernels/cast.h"
#include "kernels/statistics.h"

namespace quantd {

// The caller's memory, which must stay valid and unchanged until the job ends.
struct InMemory {
  void* bytes = nullptr;
};

struct InFile {
  const File* file = nullptr;
  int64_t offset = 0;
  // The daemons open the file themselves, by its path, so the bytes do not travel.
  bool shared = false;
  // They refuse it unless it was modified last at this time.
  std::optional<int64_t> modified_ns;
};

// GPU memory that a Lease has registered.
struct InRegion {
  std::string region;
  int64_t offset = 0;
};

// Where one part of a tensor is.
struct Place {
  std::variant<std::monostate, InMemory, InFile, InRegion> where;
  // The bytes from the start of one row to the start of the next. Zero means no gap.
  int64_t pitch = 0;
  // Values in a file only. If it is not zero, each run of this many rows is stored transposed, and
  // `pitch` is that of the stored rows. Where the daemons cannot turn them, the client does, and
  // clears the file's `shared`.
  int64_t transposed_rows = 0;
};

// How far dequantized values are from the originals.
struct CastError {
  double signal = 0, noise = 0;
  float worst = 0;

  // Infinite if nothing was lost.
  double SqnrDb() const;
  CastError& operator+=(const CastError& other);
};

enum class Measuring : uint8_t {
  kOff,
  // A quantize also finds its error.
  kAlso,
  // Nothing is written. A quantize needs no outputs, and a dequantize's values are the originals.
  kOnly,
};

struct Job {
  // Errors begin with this.
  std::string name;
  // Of the whole tensor. The client cuts it into windows.
  Cast cast;
  // One for each part that the cast uses.
  PerPart<Place> places;
  // For a quantize or an amax: a dequantize to BF16 that stands in for the values. Its own values
  // need no place.
  std::shared_ptr<Job> source;
  Measuring measuring = Measuring::kOff;
  // Fails the job, where the default is to set `nonfinite`.
  bool refuse_nonfinite = false;

  // Results. `amax` is for Op::kAmax, and `global_scale` for a quantize to nvfp4.
  float amax = 0;
  float global_scale = 0;
  bool nonfinite = false;
  CastError error;

  // For a quantize whose kernel is `calibrated`. They take the place of the part kStatistics.
  std::shared_ptr<const InputStatistics> statistics;
  // Jobs of one run that have the same name here, and need an amax, are cast under their largest.
  std::string amax_set;
  // Results for the transposed copy. They differ from the others with Kernel::hadamard, and the
  // amax is found only then.
  float transposed_amax = 0, transposed_global_scale = 0;

  // The job that finds this one's amax.
  Job AmaxPass() const;
  // The size of one of the part's rows as its place holds them.
  int64_t StoredRowBytes(Part part) const;
  // Whether the part comes from its place, and whether it goes there.
  bool Reads(Part part) const;
  bool Writes(Part part) const { return cast.Writes(part) && measuring != Measuring::kOnly; }
};

// The largest magnitude of `count` values as F32 bits, where a NaN is above infinity.
uint32_t AmaxBits(DType dtype, const uint8_t* values, int64_t count);

// Exact for a value that `dtype` holds.
float WidenScalar(DType dtype, uint32_t bits);
uint32_t NarrowScalar(DType dtype, float value);

}  // namespace quantd
