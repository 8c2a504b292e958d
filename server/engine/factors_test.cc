#include "server/engine/factors.h"

#include <cstring>
#include <vector>

#include "base/testing.h"
#include "kernels/cpu/device.h"

namespace quantd {
namespace {

constexpr int64_t kColumns = 512, kBytes = kColumns * sizeof(ColumnFactors);

InputStatistics Numbered(int number) {
  InputStatistics statistics{std::vector<float>(kColumns, 100),
                             std::vector<uint16_t>(kColumns, 0x3F80)};
  statistics.low_rank.back() += number;
  return statistics;
}

class FactorCacheTest : public testing::Test {
 protected:
  Memory Find(int number, int64_t block = 16) {
    const auto upload = [&](uint8_t* to, const void* from, int64_t bytes) {
      if (failure_.ok()) std::memcpy(to, from, bytes);
      ++uploads_;
      return failure_;
    };
    return cache_.Find(Numbered(number), block, upload).value_or(Memory{});
  }

  static bool Holds(const Memory& memory, int number, int64_t block = 16) {
    const std::vector<ColumnFactors> factors = Numbered(number).Factors(block);
    const auto* bytes = reinterpret_cast<const uint8_t*>(factors.data());
    return memory.size >= kBytes && std::memcmp(memory.data(), bytes, kBytes) == 0;
  }

  std::unique_ptr<Device> device_ = cpu::NewDevice("cpu", 1);
  FactorCache cache_{*device_, 2 * kBytes};
  absl::Status failure_;
  int uploads_ = 0;
};

TEST_F(FactorCacheTest, KeepsTheLatestThatFit) {
  for (const int number : {0, 1, 0, 2, 0}) EXPECT_TRUE(Holds(Find(number), number));
  EXPECT_EQ(uploads_, 3);
  EXPECT_TRUE(Holds(Find(1), 1));
  EXPECT_TRUE(Holds(Find(1, 32), 1, 32));
  EXPECT_EQ(uploads_, 5);
}

TEST_F(FactorCacheTest, LeavesAloneWhatIsInUse) {
  const std::vector<Memory> held = {Find(0), Find(1), Find(2), Find(3)};
  for (int number = 0; number < 4; ++number) EXPECT_TRUE(Holds(held[number], number));
}

TEST_F(FactorCacheTest, UploadsAgainAfterAFailure) {
  failure_ = absl::ResourceExhaustedError("out of memory");
  EXPECT_EQ(Find(0).size, 0);
  failure_ = absl::OkStatus();
  EXPECT_TRUE(Holds(Find(0), 0));
}

}  // namespace
}  // namespace quantd
