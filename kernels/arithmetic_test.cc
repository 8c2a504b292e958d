// The shortcuts in the shared arithmetic, against the long way round.
#include <array>

#include "base/testing.h"
#include "kernels/scale.h"

namespace quantd {
namespace {

TEST(PhiloxTest, GivesThePublishedAnswerForZeros) {
  const PhiloxWords words = Philox(0, 0);
  EXPECT_THAT((std::array{words.x, words.y, words.z, words.w}),
              testing::ElementsAre(0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8));
}

// A wrong last bit of the quotient matters only beside a tie between two codes. So for every
// mantissa of the scale, this tries the F32 values around a tie of each mantissa.
TEST(FloatScaleTest, GivesTheCodeOfATrueDivision) {
  for (uint32_t mantissa = 0; mantissa < 1U << 23; ++mantissa) {
    // The exponent cannot matter but at the ends of the range, which take their turns.
    const uint32_t exponent = std::array{78U, 120U, 245U}[mantissa % 3];
    const float scale = FloatFrom(exponent << 23 | mantissa);
    const FloatScale fast{scale, true, scale, 1 / scale};
    for (int odd = 1; odd < 32; odd += 2) {
      const uint32_t near_tie = BitsOf(static_cast<float>(odd) * 0x1p-10F * scale);
      for (const uint32_t bits : {near_tie - 1, near_tie, near_tie + 1}) {
        const float x = FloatFrom(bits);
        if (fast.Apply(x) == x / scale) continue;
        ASSERT_EQ(Encode<E4M3>(fast.Apply(x)), Encode<E4M3>(x / scale))
            << std::hexfloat << x << " / " << scale;
      }
    }
  }
}

TEST(PackTest, TheLeastOfTheLinesIsTheE2m1Code) {
  for (uint32_t top = 0; top < 0x7F80; ++top) {
    const uint32_t bits = top << 16;
    const std::array values = {
        FloatFrom(bits),  FloatFrom(bits + 1),  FloatFrom(bits + 0xFFFF),  0.0F,
        -FloatFrom(bits), -FloatFrom(bits + 1), -FloatFrom(bits + 0xFFFF), -INFINITY};
    const uint32_t word = PackE2m1(values.data());
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_EQ(word >> (4 * i) & 15, Encode<E2M1>(values[i])) << values[i];
  }
}

}  // namespace
}  // namespace quantd
