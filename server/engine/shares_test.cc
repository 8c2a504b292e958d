#include "server/engine/shares.h"

#include <algorithm>

#include "base/testing.h"

namespace quantd {
namespace {

using std::chrono::seconds;

constexpr double kLong = 10 * Shares::kTurnSeconds;

TEST(PacesTest, AWaitBehindOtherLaunchesIsNotChargedAndALastingSlowdownIs) {
  const Kernel kernel;
  Paces paces;
  EXPECT_EQ(paces.SecondsFor(kernel, 100), 0);
  for (const double taken : {5, 1, 9, 7}) paces.Learn(kernel, 100, taken);
  EXPECT_NEAR(paces.SecondsFor(kernel, 200), 2, 0.02);
  EXPECT_EQ(paces.SecondsFor({.op = Op::kAmax}, 100), 0);
  for (int i = 0; i < 1000; ++i) paces.Learn(kernel, 100, 3);
  EXPECT_DOUBLE_EQ(paces.SecondsFor(kernel, 100), 3);
}

class SharesTest : public testing::Test {
 protected:
  Shares::Account& Arrive(const std::string& client) { return shares_.Arrive(client, 1, now_); }

  // One item of `client`'s comes, runs and ends.
  Shares::Account& Use(const std::string& client, double taken) {
    Shares::Account& account = Arrive(client);
    shares_.Start(account, 0);
    shares_.End(account, 0, taken, now_);
    return account;
  }

  Shares shares_;
  Shares::Clock::time_point now_;
};

TEST_F(SharesTest, AClientAloneIsNeverHeldBack) {
  for (int i = 0; i < 16; ++i) shares_.Start(Arrive("a"), kLong);
  EXPECT_TRUE(shares_.MayStart(Arrive("a")));
  EXPECT_FALSE(shares_.IsShared(now_));
}

TEST_F(SharesTest, AClientThatIsAheadWaitsWhileOneBehindKeepsTheDeviceBusy) {
  Shares::Account& behind = Arrive("behind");
  const Shares::Account& ahead = Use("ahead", 1);
  EXPECT_TRUE(shares_.MayStart(ahead));
  shares_.Start(behind, kLong);
  EXPECT_FALSE(shares_.MayStart(ahead));
  EXPECT_TRUE(shares_.MayStart(behind));
  shares_.End(behind, kLong, kLong, now_);
  EXPECT_TRUE(shares_.MayStart(ahead));
  behind.ready = kLong;
  EXPECT_FALSE(shares_.MayStart(ahead));
}

TEST_F(SharesTest, ALightClientLeavesTheDeviceBusyAndItsQueueShort) {
  shares_.Start(Arrive("light"), Shares::kTurnSeconds / 10);
  Shares::Account& heavy = Use("heavy", 1);
  int started = 0;
  for (; started < 16 && shares_.MayStart(Arrive("heavy")); ++started) shares_.Start(heavy, kLong);
  EXPECT_EQ(started, 2);
}

TEST_F(SharesTest, TimeThatWasNotAskedForIsNotOwed) {
  const Shares::Account& light = Use("light", 0);
  for (int i = 0; i < 100; ++i) Use("heavy", 1);
  Arrive("light");
  EXPECT_NEAR(light.used, 100, 0.1);
  EXPECT_NEAR(Arrive("new").used, 100, 0.1);
}

TEST_F(SharesTest, AStreamOfNewClientsDoesNotStarveASteadyOne) {
  std::vector<Shares::Account*> waiting = {&Arrive("steady")};
  for (int i = 0; i < 9; ++i) waiting.push_back(&Arrive(std::to_string(i)));
  int steady_turns = 0;
  for (int i = 9; i < 1009; ++i) {
    const auto next = std::ranges::min_element(waiting, {}, [](auto* one) { return one->used; });
    shares_.Start(**next, 1);
    shares_.End(**next, 1, 1, now_);
    steady_turns += next == waiting.begin() ? 1 : 0;
    *next = &Arrive(next == waiting.begin() ? "steady" : std::to_string(i));
  }
  // It is one of ten at any time.
  EXPECT_GT(steady_turns, 40);
}

TEST_F(SharesTest, AClientIsForgottenOnceItIsQuiet) {
  Use("done", 1);
  Arrive("waiting");
  EXPECT_TRUE(shares_.IsShared(now_));
  EXPECT_FALSE(shares_.IsShared(now_ + seconds(1)));
}

}  // namespace
}  // namespace quantd
