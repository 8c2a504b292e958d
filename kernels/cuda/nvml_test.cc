#include "kernels/cuda/nvml.h"

#include <dlfcn.h>

#include "base/testing.h"

namespace quantd::cuda {
namespace {

class NvmlTest : public testing::Test {
  // A library that is loaded is found by its name, before any other.
  void SetUp() override {
    ASSERT_NE(dlopen("kernels/cuda/libnvidia-ml.so.1", RTLD_NOW), nullptr) << dlerror();
  }
};

TEST_F(NvmlTest, AMigInstanceHasAPrefixOfItsOwn) {
  EXPECT_EQ(DeviceId("a", "NVIDIA H100"), "GPU-a");
  EXPECT_EQ(DeviceId("b", "NVIDIA H100"), "MIG-b");
  EXPECT_EQ(DeviceId("unlisted", "NVIDIA H100"), "GPU-unlisted");
  EXPECT_EQ(DeviceId("unlisted", "NVIDIA H100 MIG 3g.40gb"), "MIG-unlisted");
}

TEST_F(NvmlTest, AnInstanceHasItsOwnProcessesAndItsCardsReadings) {
  for (const auto& [id, others] : {std::pair("GPU-a", 4), std::pair("MIG-b", 1)}) {
    DeviceState state;
    ReadManagementState(id, state);
    EXPECT_EQ(state.other_processes, others);
    EXPECT_THAT(state.throttle_reasons, testing::ElementsAre("power_cap"));
    const Readings& read = state.readings;
    EXPECT_EQ(read.sm_clock_mhz, 1410);
    EXPECT_EQ(read.memory_clock_mhz, 2619);
    EXPECT_EQ(read.power_limit_watts, 350);
    EXPECT_EQ(read.corrected_ecc_errors, 7);
    EXPECT_EQ(read.uncorrected_ecc_errors, 0);
    // The card does not tell the first, and this library lacks the call for the second.
    EXPECT_EQ(read.link_width, std::nullopt);
    EXPECT_EQ(read.temperature_celsius, std::nullopt);
  }
}

}  // namespace
}  // namespace quantd::cuda
