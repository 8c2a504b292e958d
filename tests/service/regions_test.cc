// Leases and regions, with test devices in the place of CUDA IPC.
#include <cstring>

#include "client/client.h"
#include "client/lease.h"
#include "tests/service/fixture.h"

namespace quantd {
namespace {

using Code = absl::StatusCode;

// Mxfp8Item(2), with its 64 bytes of data written to a region.
v1::QuantizeItem Into(const std::string& region, uint64_t offset, uint64_t length = 64) {
  v1::QuantizeItem item = Mxfp8Item(2);
  v1::RegionRange& range = *item.mutable_data()->mutable_region();
  range.set_region(region);
  range.set_offset(offset);
  range.set_length(length);
  return item;
}

TEST_F(ServiceTest, TheClientCastsInsideARegionOnItsDevice) {
  uint8_t* memory = devices_[1]->Export("handle", 1000);
  std::memset(memory + 101, 0x3F, 128);
  std::string expected(memory, memory + 1000);
  expected.replace(300, 32, 32, '\x7C').replace(340, 32, 32, '\x7C').replace(998, 2, 2, '\x76');
  ASSERT_OK_AND_ASSIGN(const Client client, Client::Connect({.servers = {unix_->address()}}));
  Lease lease(*unix_);
  ASSERT_OK_AND_ASSIGN(const std::string region, lease.Register("GPU-1", "handle"));
  Job job{"w",
          {{Op::kQuantize, FormatOf<MxFp8>()}, Window::Whole(2, 32)},
          {Place{InRegion{region, 101}}, Place{InRegion{region, 300}, 40},
           Place{InRegion{region, 998}}}};
  for (int i = 0; i < 2; ++i) ASSERT_OK(client.Run({&job, 1}));
  EXPECT_EQ(std::string(memory, memory + 1000), expected);
  EXPECT_TRUE(devices_[0]->launches().empty());
  EXPECT_THAT(Quantize(Into(region, 0), "GPU-0"), IsRefused("another device"));
}

TEST_F(ServiceTest, EveryRangeIsCheckedAgainstTheMeasuredSize) {
  devices_[0]->Export("handle", 1000);
  Lease lease(*unix_);
  ASSERT_OK_AND_ASSIGN(const std::string region, lease.Register("GPU-0", "handle"));
  EXPECT_OK(Quantize(Into(region, 936)));
  EXPECT_THAT(Quantize(Into(region, 0, 63)), IsRefused("needs 64 bytes"));
  for (const uint64_t far : {uint64_t{1000}, uint64_t{1001}, uint64_t{1} << 63, ~uint64_t{0}}) {
    EXPECT_THAT(Quantize(Into(region, far)), IsRefused("outside the region's 1000"));
    EXPECT_THAT(Quantize(Into(region, 1, far)), IsRefused("outside the region's 1000"));
  }
}

TEST_F(ServiceTest, RegionsAreForUnixSocketsAndTheirOwnLease) {
  Start({.max_regions = 1});
  devices_[0]->Export("handle", 1000);
  EXPECT_THAT(Lease(*tcp_).Register("GPU-0", "handle"), Fails(Code::kPermissionDenied, "Unix"));
  Lease lease(*unix_);
  EXPECT_THAT(lease.Register("GPU-9", "handle"), Fails(Code::kNotFound, "GPU-9"));
  EXPECT_THAT(lease.Register("GPU-0", "other"), IsRefused("no such handle"));
  ASSERT_OK_AND_ASSIGN(const std::string region, lease.Register("GPU-0", "handle"));
  EXPECT_THAT(lease.Register("GPU-0", "handle"), Fails(Code::kResourceExhausted, "--max-regions"));

  v1::QuantizeRequest request;
  *request.add_items() = Into(region, 0);
  EXPECT_EQ(Send(*tcp_, request)->results(0).error().code(),
            static_cast<int>(Code::kPermissionDenied));
  EXPECT_THAT(Lease(*unix_).Release(region), Fails(Code::kNotFound, "no such region"));
  EXPECT_THAT(Quantize(Into(std::string(16, '\0'), 0)), Fails(Code::kNotFound, "no such region"));
  EXPECT_OK(Quantize(Into(region, 0)));
}

TEST_F(ServiceTest, ARegionInUseOutlivesItsRelease) {
  const uint8_t* memory = devices_[0]->Export("handle", 64);
  Lease lease(*unix_);
  ASSERT_OK_AND_ASSIGN(const std::string region, lease.Register("GPU-0", "handle"));
  auto held = StartHeld(Into(region, 0));
  auto released = std::async(std::launch::async, [&] { return lease.Release(region); });
  EXPECT_TRUE(Eventually([&] { return !daemon_->engine().regions().Find(region).ok(); }));
  EXPECT_EQ(devices_[0]->open_imports(), 1);
  devices_[0]->Resume();
  EXPECT_OK(released.get());
  EXPECT_EQ(devices_[0]->open_imports(), 0);
  EXPECT_EQ(std::string(memory, memory + 64), std::string(64, '\x7C'));
  EXPECT_OK(held.get());
}

TEST_F(ServiceTest, ABrokenLeaseClosesItsRegions) {
  devices_[0]->Export("handle", 64);
  grpc::ClientContext context;
  const auto stream = unix_->stub().Lease(&context);
  v1::LeaseResponse response;
  ASSERT_TRUE(stream->Write(FromText<v1::LeaseRequest>(
                  "register_region { device: 'GPU-0' handle: 'handle' }")) &&
              stream->Read(&response));
  EXPECT_EQ(response.size(), 64);
  context.TryCancel();
  EXPECT_TRUE(Eventually([&] { return devices_[0]->open_imports() == 0; }));
  EXPECT_THAT(Quantize(Into(response.region(), 0)), Fails(Code::kNotFound, "lease has ended"));
}

TEST_F(ServiceTest, AnIdleLeaseDoesNotHoldUpAStop) {
  devices_[0]->Export("handle", 64);
  Lease lease(*unix_);
  ASSERT_OK(lease.Register("GPU-0", "handle"));
  daemon_->Stop(std::chrono::hours(1));
  EXPECT_EQ(devices_[0]->open_imports(), 0);
}

}  // namespace
}  // namespace quantd
