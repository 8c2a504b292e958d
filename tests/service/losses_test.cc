// What the loss of a device costs, and what it does not.
#include "client/lease.h"
#include "tests/service/fixture.h"

namespace quantd {
namespace {

using Code = absl::StatusCode;

const absl::Status kSticky = absl::DataLossError("illegal address");

// Enough to be spread over both devices, in several batches on each.
v1::QuantizeRequest Spread() {
  v1::QuantizeRequest request;
  for (int i = 0; i < 8; ++i) {
    *request.add_items() = Mxfp8Item(20'000);
    if (i >= 4) request.mutable_items(i)->set_format("mxfp8:ceil");
  }
  return request;
}

void ExpectAllRightOn(const std::string& device,
                      const absl::StatusOr<v1::QuantizeResponse>& response) {
  ASSERT_OK(response);
  ASSERT_EQ(response->results_size(), 8);
  for (int i = 0; const v1::QuantizeResult& result : response->results()) {
    EXPECT_OK(FromItemError(result.error()));
    EXPECT_EQ(result.device(), device);
    EXPECT_TRUE(result.data() == std::string(20'000 * 32, i++ < 4 ? '\x7C' : '\x74'));
  }
}

TEST_F(ServiceTest, TheItemsOfALostDeviceGoToAnother) {
  devices_[0]->FailLaunches(kSticky);
  ExpectAllRightOn("GPU-1", Send(*tcp_, Spread()));
  const size_t launches = devices_[0]->launches().size();
  EXPECT_GT(launches, 0);
  // It is idle, and must not look the least loaded.
  ExpectAllRightOn("GPU-1", Send(*tcp_, Spread()));
  EXPECT_EQ(devices_[0]->launches().size(), launches);
  EXPECT_THAT(Quantize(Mxfp8Item(1), "GPU-0"),
              Fails(Code::kUnavailable, "GPU-0 is lost: illegal address"));
  EXPECT_EQ(CheckHealth(tcp_->address()), Health::SERVING);
  EXPECT_FALSE(no_device_left_);

  ASSERT_OK_AND_ASSIGN(const auto later, Connection::Open(tcp_->address(), 1));
  ASSERT_TRUE(later->info().devices_size() == 1 && later->info().lost_devices_size() == 1);
  EXPECT_EQ(later->info().lost_devices(0).id(), "GPU-0");
  EXPECT_EQ(later->info().lost_devices(0).reason(), "illegal address");
}

TEST_F(ServiceTest, AHungDeviceGivesItsItemsAndItsBudgetBack) {
  Start({.max_queued_bytes = 32 << 20, .max_kernel_seconds = 3});
  devices_[0]->Hold();
  ExpectAllRightOn("GPU-1", Send(*tcp_, Spread()));
  EXPECT_THAT(daemon_->engine().LossOf(0), Fails(Code::kDataLoss, "--max-kernel-seconds"));
  EXPECT_TRUE(Eventually([&] { return daemon_->engine().budget().Reserve("all", 32 << 20).ok(); }));
}

TEST_F(ServiceTest, ALostDeviceEndsItsOwnLeases) {
  for (TestDevice* device : devices_) device->Export("handle", 64);
  Lease doomed(*unix_), other(*unix_);
  ASSERT_OK_AND_ASSIGN(const std::string gone, doomed.Register("GPU-0", "handle"));
  ASSERT_OK_AND_ASSIGN(const std::string kept, other.Register("GPU-1", "handle"));
  devices_[0]->FailLaunches(kSticky);
  EXPECT_THAT(Quantize(Mxfp8Item(1), "GPU-0"), Fails(Code::kUnavailable, "illegal address"));
  EXPECT_TRUE(Eventually([&] { return devices_[0]->open_imports() == 0; }));
  EXPECT_THAT(doomed.Release(gone), Fails(Code::kUnavailable, "the lease has ended"));
  EXPECT_THAT(other.Register("GPU-0", "handle"), Fails(Code::kFailedPrecondition, "is lost"));
  EXPECT_OK(other.Release(kept));
}

TEST_F(ServiceTest, LosingTheLastDeviceFailsHealth) {
  for (TestDevice* device : devices_) device->FailLaunches(kSticky);
  EXPECT_THAT(Quantize(Mxfp8Item(1)), Fails(Code::kUnavailable, "illegal address"));
  EXPECT_EQ(CheckHealth(tcp_->address()), Health::NOT_SERVING);
  EXPECT_TRUE(no_device_left_);
}

// Under AddressSanitizer, this finds a loss that reaches a server which Stop is destroying.
TEST_F(ServiceTest, TheLastDeviceMayBeLostAtAnyMomentOfADrain) {
  for (int microseconds = 0; microseconds < 3000; microseconds += 100) {
    Start({});
    no_device_left_ = false;
    daemon_->engine().scheduler(0).NoteFailure(kSticky);
    auto stopped = std::async(std::launch::async, [&] { daemon_->Stop(std::chrono::minutes(1)); });
    std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
    daemon_->engine().scheduler(1).NoteFailure(kSticky);
    stopped.get();
    EXPECT_TRUE(no_device_left_);
  }
}

}  // namespace
}  // namespace quantd
