// quantd's casts in the caller's own process: the C interface of libquantd_ops.so.
// docs/formats.md defines the formats, the options and the buffers.
#ifndef QUANTD_H_
#define QUANTD_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// QUANTD_FIND_AMAX writes QUANTD_AMAX, and needs no format.
enum { QUANTD_QUANTIZE, QUANTD_DEQUANTIZE, QUANTD_FIND_AMAX };
enum { QUANTD_BF16, QUANTD_F16, QUANTD_F32 };
enum { QUANTD_ROWWISE, QUANTD_TRANSPOSED, QUANTD_BOTH };
enum { QUANTD_PLAIN, QUANTD_SWIZZLED, QUANTD_COLUMN_MAJOR, QUANTD_PACKED_UE8M0 };
enum { QUANTD_UNROUNDED, QUANTD_ROUND_TO_POWER_OF_TWO, QUANTD_ROUND_TO_BF16, QUANTD_ROUND_TO_F16 };
enum {
  QUANTD_NOT_FUSED,
  QUANTD_SILU_MUL,
  QUANTD_RMS_NORM,
  QUANTD_ADD_RMS_NORM,
  QUANTD_SILU_MUL_BACKWARD
};

// Flags. The first five say that a field is given.
enum {
  QUANTD_HAS_AMAX = 1,
  QUANTD_HAS_GLOBAL_SCALE = 2,
  QUANTD_HAS_AMAX_CAP = 4,
  QUANTD_HAS_SEED = 8,
  QUANTD_HAS_GATING = 16,
  // QUANTD_GLOBAL_SCALE is an input.
  QUANTD_GLOBAL_SCALE_IN_MEMORY = 32,
  QUANTD_WEIGHT_PLUS_ONE = 64,
  QUANTD_WANT_WIDE = 128,
  // The transposed copy is cast after a Hadamard transform, under an amax of its own.
  QUANTD_HADAMARD = 256,
  // QUANTD_AMAX and QUANTD_SEED are inputs.
  QUANTD_AMAX_IN_MEMORY = 512,
  QUANTD_SEED_IN_MEMORY = 1024,
  // A norm's weight is F32, and not of the values' type.
  QUANTD_F32_WEIGHT = 2048
};

// A cast's buffers. Later releases may add more at the end.
enum {
  QUANTD_VALUES,
  QUANTD_DATA,
  QUANTD_SCALE,
  QUANTD_TRANSPOSED_DATA,
  QUANTD_TRANSPOSED_SCALE,
  QUANTD_RESIDUAL,
  QUANTD_WEIGHT,
  QUANTD_SUM,
  QUANTD_WIDE,
  // An F32, or one for each expert. Unless it is an input it is optional, and gets the one used,
  // and with QUANTD_HADAMARD the transposed copy's after it.
  QUANTD_GLOBAL_SCALE,
  // An int32 for each expert.
  QUANTD_ROW_COUNTS,
  // That of SiLU-mul's result, for its backward pass.
  QUANTD_GRADIENT,
  // An F32, and with QUANTD_HADAMARD the transposed copy's after it.
  QUANTD_AMAX,
  // A uint64, aligned to 8 bytes.
  QUANTD_SEED,
  QUANTD_PARTS
};

// Zero is the default of every field from `op` on.
struct quantd_cast {
  // sizeof(struct quantd_cast), by which later releases may add fields.
  uint64_t size;
  // As "nvfp4" or "mxfp8:floor".
  const char* format;
  // Of the matrix that is cast, which is a fused op's result. With experts, of each one's.
  int64_t rows, columns;
  int32_t op, dtype, orientation, scale_layout, scale_rounding, fused_op;
  uint32_t flags, experts;
  uint64_t seed;
  float amax, global_scale, amax_cap;
  // SiLU-mul's, both ways, with QUANTD_HAS_GATING.
  float limit, alpha, beta;
  // RMSNorm's.
  float epsilon;
  // With QUANTD_HADAMARD and QUANTD_HAS_AMAX.
  float transposed_amax;
};

// A matrix of bytes, with any alignment; one of 16 is fastest. A pitch of zero means no gaps.
struct quantd_buffer {
  void* bytes;
  int64_t pitch;
};

struct quantd_extent {
  int64_t rows, row_bytes;
};

struct quantd_format {
  // The rule is the default one, and empty if the format has none.
  const char *name, *rule, *element_type, *scale_type;
  // A region is what one stored scale covers. A side of zero spans the tensor.
  int32_t element_bits, region_rows, region_columns, inline_scales, has_global_scale;
};

#define QUANTD_CPU (-1)
#define QUANTD_WORKSPACE_BYTES 32

// Returns 0 past the last format.
int quantd_describe(int index, struct quantd_format* format);

// The next two return NULL, or else a message that lasts until this thread's next call.

// Gives the sizes of the first `parts` buffers. One that the cast lacks is empty.
const char* quantd_check(const struct quantd_cast* cast, struct quantd_extent* extents, int parts);

// Enqueues the cast on `stream`, a cudaStream_t of the GPU whose ordinal is `device`. It allocates
// nothing and never waits, so a graph may capture it. On QUANTD_CPU it returns when the cast is
// done. No output may overlap another buffer. The workspace, aligned to 8 bytes, may be NULL unless
// the cast has to find its tensor's amax.
const char* quantd_launch(const struct quantd_cast* cast, const struct quantd_buffer* buffers,
                          int parts, void* workspace, int device, void* stream);

#ifdef __cplusplus
}
#endif

#endif  // QUANTD_H_
