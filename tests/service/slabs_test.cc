// The C++ client gives the same bytes however it cuts a job.
#include <random>

#include "client/client.h"
#include "tests/service/fixture.h"

namespace quantd {
namespace {

class SlabsTest : public ServiceTest {
 protected:
  struct Result {
    PerPart<std::vector<uint8_t>> parts;
    float global_scale = 0, transposed_global_scale = 0;
  };

  // On the same inputs each time. As BF16 or F32 they are positive, and from 2^-15 to 2.
  Result RunIn(int64_t slab_bytes, const Cast& cast) {
    Result result;
    std::vector<Job> jobs = {{"x", cast}};
    for (const Part part : kParts) {
      std::vector<uint8_t>& bytes = result.parts[part];
      std::mt19937 random(part);
      for (int64_t i = 0; i < cast.ExtentOf(part).bytes(); ++i)
        bytes.push_back(i % 2 == 0 ? random() : 0x38 + random() % 8);
      if (cast.Uses(part)) jobs[0].places[part] = {InMemory{bytes.data()}};
    }
    EXPECT_OK(Client::Connect({.servers = {unix_->address()}, .slab_bytes = slab_bytes})
                  .value()
                  .Run(jobs));
    result.global_scale = jobs[0].global_scale;
    result.transposed_global_scale = jobs[0].transposed_global_scale;
    return result;
  }
};

TEST_F(SlabsTest, TheCastsOfTrainingAreThoseOfOneSlab) {
  const Window window = Window::Whole(272, 544);
  constexpr Orientation kBoth = Orientation::kBoth;
  const std::vector<Cast> casts = {
      {{.format = FormatOf<NvFp4Training>(), .orientation = kBoth, .hadamard = true},
       window,
       {.stochastic_seed = 1}},
      {{.format = FormatOf<NvFp4Square>()}, window},
      {{.format = FormatOf<Fp8Tensor>(), .orientation = kBoth}, window},
      {{.format = FormatOf<NvFp4>(), .fused = FusedOp::kSiluMulBackward},
       window,
       {.fused = {.limit = 1}}},
      {{.format = FormatOf<MxFp8>(), .fused = FusedOp::kRmsNorm},
       window,
       {.fused = {.f32_weight = true}}},
  };
  for (const Cast& cast : casts) {
    const Result whole = RunIn(4 << 20, cast), cut = RunIn(8 << 10, cast);
    EXPECT_TRUE(cut.parts == whole.parts) << cast.kernel.format->name;
    EXPECT_EQ(cut.global_scale, whole.global_scale);
    EXPECT_EQ(cut.transposed_global_scale, whole.transposed_global_scale);
    if (cast.kernel.hadamard) {
      EXPECT_GT(cut.transposed_global_scale, 0);
      EXPECT_NE(cut.transposed_global_scale, cut.global_scale);
    }
  }
}

}  // namespace
}  // namespace quantd
