#include "server/engine/courtesy.h"

#include <sched.h>

#include "base/testing.h"

namespace quantd {
namespace {

using std::chrono::seconds;

TEST(CourtesyTest, ACopyYieldsOnlyWhileSmallCallsComeAndItIsNotStarved) {
  Courtesy::Clock::time_point now(seconds(100));
  Courtesy courtesy([&] { return now; });
  const auto yields = [&](seconds takes = {}) {
    int policy = -1;
    courtesy.Run([&] { policy = sched_getscheduler(0), now += takes; });
    return policy == SCHED_IDLE;
  };
  EXPECT_FALSE(yields());
  courtesy.NoteSmallCall();
  EXPECT_TRUE(yields());
  now += seconds(3);
  EXPECT_FALSE(yields());

  courtesy.NoteSmallCall();
  EXPECT_TRUE(yields(seconds(1)));
  courtesy.NoteSmallCall();
  EXPECT_FALSE(yields());
  now += seconds(11);
  courtesy.NoteSmallCall();
  EXPECT_TRUE(yields());
}

}  // namespace
}  // namespace quantd
