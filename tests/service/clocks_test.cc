// A call's deadline does not depend on the wall clock.
#include "absl/cleanup/cleanup.h"
#include "grpc/support/time.h"
#include "tests/service/fixture.h"

// gRPC reads its clocks through this.
extern gpr_timespec (*gpr_now_impl)(gpr_clock_type);

namespace quantd {
namespace {

// Makes gRPC's reading of the wall clock disagree with the readings around it, as it does in a
// thread that loses its core between them.
class LaggingClock final : public testing::Environment {
 public:
  static inline std::atomic<int> lag_seconds = 0;

  // Before gRPC has threads.
  void SetUp() override { true_now_ = std::exchange(gpr_now_impl, &Now); }

 private:
  static gpr_timespec Now(gpr_clock_type clock) {
    gpr_timespec now = true_now_(clock);
    if (clock == GPR_CLOCK_REALTIME) now.tv_sec -= lag_seconds;
    return now;
  }

  static inline decltype(gpr_now_impl) true_now_ = nullptr;
};

const auto* const kLaggingClock = testing::AddGlobalTestEnvironment(new LaggingClock);

TEST_F(ServiceTest, AnOldReadingOfTheWallClockExpiresNoCall) {
  auto held = StartHeld(Mxfp8Item(1));
  const absl::Cleanup catch_up = [] { LaggingClock::lag_seconds = 0; };
  LaggingClock::lag_seconds = 3600;
  devices_[0]->Resume();
  ASSERT_OK_AND_ASSIGN(const v1::QuantizeResult result, held.get());
  EXPECT_EQ(result.data(), std::string(32, '\x7C'));
}

}  // namespace
}  // namespace quantd
