#include "server/engine/devices.h"

#include "base/testing.h"
#include "server/benchmark/runner.h"
#include "server/engine/test_device.h"

namespace quantd {
namespace {

TEST(DevicesTest, ConversionsThatDisagreeAreReplacedBySoftware) {
  for (const bool faulty : {false, true}) {
    auto device = std::make_unique<TestDevice>();
    device->faulty_conversions = faulty;
    ASSERT_OK_AND_ASSIGN(const ReadyDevice ready, Prove(std::move(device)));
    EXPECT_EQ(ready.software_conversions, faulty);
  }
}

TEST(DevicesTest, ADeviceThatStillFailsDoesNotServeAndTheOthersDo) {
  const auto prove = [](const std::vector<std::string>& ids) {
    FoundDevices found;
    for (const std::string& id : ids) {
      auto device = std::make_unique<TestDevice>(id);
      if (id == "GPU-bad") device->FailLaunches(absl::InternalError("no kernel image"));
      found.devices.push_back(std::move(device));
    }
    return ProveAll(std::move(found));
  };
  const auto failed =
      Fails(absl::StatusCode::kInternal, "GPU-bad failed its check: no kernel image");
  EXPECT_THAT(prove({"GPU-bad"}), failed);
  ASSERT_OK_AND_ASSIGN(const DeviceSet set, prove({"GPU-bad", "GPU-good"}));
  ASSERT_TRUE(set.devices.size() == 1 && set.failed.size() == 1);
  EXPECT_EQ(set.devices[0].info().id, "GPU-good");
  EXPECT_THAT(set.failed[0].why, failed);
}

// Whether a GPU would run the lean form of the launch's kernel on its first task.
bool IsLean(const Launch& launch) {
  const Task& task = launch.tasks[0];
  return task.columns % 128 == 0 && reinterpret_cast<uintptr_t>(task.values.bytes) % 16 == 0 &&
         !task.stochastic;
}

TEST(DevicesTest, TheCheckFindsAFaultInAnyOneFormOfAKernel) {
  using Form = bool (*)(const Launch&);
  const std::vector<std::pair<std::string, Form>> forms = {
      {"swizzled", [](const Launch& one) { return one.tasks[0].swizzled() && IsLean(one); }},
      {"swizzled, general",
       [](const Launch& one) { return one.tasks[0].swizzled() && !IsLean(one); }},
      {"swizzled dequantize",
       [](const Launch& one) {
         return one.tasks[0].swizzled() && one.kernel.op == Op::kDequantize;
       }},
      {"stochastic", [](const Launch& one) { return one.tasks[0].stochastic; }},
      {"large nvfp4",
       [](const Launch& one) {
         return one.as_if_large && one.kernel.format == FormatOf<NvFp4>() && IsLean(one);
       }},
      {"lean fp8-group",
       [](const Launch& one) { return one.kernel.format.is<Fp8Group>() && IsLean(one); }},
      {"batched amax",
       [](const Launch& one) { return one.kernel.op == Op::kAmax && one.tasks.size() > 1; }},
      {"transposed alone",
       [](const Launch& one) { return one.kernel.orientation == Orientation::kTransposed; }},
      {"column-major",
       [](const Launch& one) { return one.tasks[0].layout == ScaleLayout::kColumnMajor; }},
      {"packed", [](const Launch& one) { return one.tasks[0].layout == ScaleLayout::kPackedE8m0; }},
      {"gpt-oss's gate", [](const Launch& one) { return one.tasks[0].fused.alpha != 1; }},
      {"swizzled norm",
       [](const Launch& one) {
         return InfoOf(one.kernel.fused).normalizes && one.tasks[0].swizzled();
       }},
      {"fused amax",
       [](const Launch& one) {
         return one.kernel.op == Op::kAmax && one.kernel.fused != FusedOp::kNone;
       }},
      {"experts", [](const Launch& one) { return one.tasks[0].experts > 1; }},
      {"measuring", [](const Launch& one) { return one.kernel.op == Op::kCompare; }},
  };
  for (const auto& [name, form] : forms) {
    auto device = std::make_unique<TestDevice>();
    device->spoils = form;
    EXPECT_THAT(Prove(std::move(device)), Fails(absl::StatusCode::kInternal, "on GPU-test"))
        << name;
  }
}

TEST(DevicesTest, ABenchmarkDoesNotTimeWrongOutput) {
  TestDevice device;
  device.faulty_conversions = true;
  ASSERT_OK_AND_ASSIGN(
      BenchmarkRunner runner,
      BenchmarkRunner::Create(device, [](const auto& step) { return step(); }, 1 << 30));
  EXPECT_THAT(runner.Run({{Cast{{Op::kQuantize, FormatOf<MxFp4>()}, Window::Whole(300, 64)}}}),
              Fails(absl::StatusCode::kInternal, "of row 299"));
}

TEST(DevicesTest, ReadsTheChoice) {
  ASSERT_OK_AND_ASSIGN(const FoundDevices found, FindDevices("cpu:2"));
  ASSERT_EQ(found.devices.size(), 2);
  EXPECT_EQ(found.devices[1]->info().id, "cpu-1");
  EXPECT_THAT(FindDevices("cpu:0"), IsRefused("from 1 to"));
  EXPECT_THAT(FindDevices("99"), IsRefused("--devices 99"));
  EXPECT_TRUE(SameDeviceId("GPU-ab12", "AB12"));
  EXPECT_TRUE(SameDeviceId("MIG-ab12", "GPU-ab12"));
  EXPECT_FALSE(SameDeviceId("GPU-ab12", "GPU-ab13"));
}

}  // namespace
}  // namespace quantd
