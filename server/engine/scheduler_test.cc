#include "server/engine/scheduler.h"

#include <future>
#include <list>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "server/engine/test_device.h"

namespace quantd {
namespace {

using testing::ElementsAre;

// A request of tensors of 32 columns whose bytes are all 0x3F, which mxfp8 turns into 0x7C.
struct Call {
  explicit Call(const std::vector<int64_t>& rows, Format format = FormatOf<MxFp8>()) {
    for (const int64_t count : rows) {
      Item& item =
          request.items.emplace_back(Cast{{Op::kQuantize, format}, Window::Whole(count, 32)});
      for (const Part part : {kValues, kData, kScale}) {
        const Extent extent = item.cast.ExtentOf(part);
        item.buffers[part] = {
            MessageBytes{absl::Cord(std::string(part == kValues ? extent.bytes() : 0, '\x3F'))},
            extent, extent.row_bytes, part != kValues};
      }
    }
    request.unfinished = std::ssize(rows);
    request.wanted = [this] { return cancelled ? absl::CancelledError("gone") : absl::OkStatus(); };
    request.done = [this] { done = true; };
  }

  void Submit(Scheduler& scheduler) {
    std::vector<Item*> items;
    items.reserve(request.items.size());
    for (Item& item : request.items) items.push_back(&item);
    scheduler.Submit(request, items);
  }

  absl::Status Await(size_t item = 0) {
    return Eventually([this] { return done.load(); }) ? request.items[item].status
                                                      : absl::DeadlineExceededError("not done");
  }

  bool Right(size_t item = 0) const {
    const Buffer& data = request.items[item].buffers[kData];
    return std::get<MessageBytes>(data.location).content ==
           std::string(data.extent.bytes(), '\x7C');
  }

  Request request;
  std::atomic<bool> cancelled = false, done = false;
};

class SchedulerTest : public testing::Test {
 protected:
  // Keeps the lane that small calls take busy, so that the next ones wait.
  void Block() {
    device_.Hold();
    blocker_.Submit(scheduler_);
    ASSERT_TRUE(Eventually([&] { return device_.held() == 1; }));
  }

  TestDevice device_;
  DataRoots roots_;
  PinnedAllowance pinned_{4 << 20};
  Call blocker_{{1}};
  std::atomic<int> depth_ = 0, losses_ = 0;
  Scheduler scheduler_{device_,
                       roots_,
                       pinned_,
                       {.bulk_lanes = 1,
                        .executor = {[](const Launch&, double) {}, [](const Buffer&) {}},
                        .on_batch = [](int, double) {},
                        .on_queue_depth = [this](int change) { depth_ += change; },
                        .on_lost = [this](const absl::Status&) { ++losses_; },
                        .hand_over = [](Request&, Item&) { return false; }}};
};

TEST_F(SchedulerTest, WaitingItemsOfOneFormatShareALaunchForEachPass) {
  Block();
  Call first({1, 7, 30});
  Call other({2, 5}, FormatOf<NvFp4>());
  Call second({3});
  for (Call* call : {&first, &other, &second}) call->Submit(scheduler_);
  EXPECT_EQ(depth_, 6);
  device_.Resume();
  for (Call* call : {&first, &other, &second}) ASSERT_OK(call->Await());
  EXPECT_THAT(device_.launches(), ElementsAre(1, 4, 2, 2));
  EXPECT_TRUE(first.Right(2) && second.Right());
  EXPECT_EQ(depth_, 0);
}

TEST_F(SchedulerTest, ASmallCallPassesLargeOnesWhichTakeTurns) {
  device_.Hold(1 << 20);
  Call hog({100'000, 100'001, 100'002, 100'003});
  Call large({100'000});
  Call small({1});
  hog.Submit(scheduler_);
  ASSERT_TRUE(Eventually([&] { return device_.held() == 1; }));
  std::atomic<bool> before_the_hog = false;
  large.request.done = [&] { before_the_hog = !hog.done, large.done = true; };
  large.Submit(scheduler_);
  small.Submit(scheduler_);
  EXPECT_OK(small.Await());
  device_.Resume();
  ASSERT_OK(large.Await());
  ASSERT_OK(hog.Await());
  EXPECT_TRUE(before_the_hog && hog.Right(3));
}

// Every call of both clients is waiting from the start, so nothing depends on the threads' timing.
TEST_F(SchedulerTest, ClientsGetEqualTimeHoweverManyCallsTheyHaveAndHoweverLarge) {
  device_.bytes_per_second = 1e9;
  for (const auto& [few_rows, many_rows] : {std::pair(2000, 2000), {500, 4000}, {40'000, 20'000}}) {
    // From these the scheduler learns how long the kernel takes.
    for (const int64_t rows : {few_rows, many_rows}) {
      Call first({rows});
      first.Submit(scheduler_);
      ASSERT_OK(first.Await());
    }
    std::list<Call> calls;
    std::atomic<int64_t> many_done = 0, many_done_before = 0;
    ASSERT_OK(scheduler_.RunAlone([&] {
      for (int i = 0; i < 128 + 32; ++i) {
        const bool few = i >= 128;
        Call& call = calls.emplace_back(std::vector<int64_t>{few ? few_rows : many_rows});
        call.request.client = absl::StrCat(few, "-", few_rows);
        call.request.done = [&, few, done = &call.done] {
          few ? many_done_before = many_done.load() : ++many_done;
          *done = true;
        };
        call.Submit(scheduler_);
      }
      return absl::OkStatus();
    }));
    for (Call& call : calls) ASSERT_OK(call.Await());
    EXPECT_NEAR(static_cast<double>(many_done_before * many_rows) / (32 * few_rows), 1, 0.3);
  }
}

TEST_F(SchedulerTest, CancelledWorkNeverLaunches) {
  Block();
  Call call({1, 2});
  call.Submit(scheduler_);
  call.cancelled = true;
  device_.Resume();
  EXPECT_THAT(call.Await(1), Fails(absl::StatusCode::kCancelled, "gone"));
  EXPECT_THAT(device_.launches(), ElementsAre(1));
}

TEST_F(SchedulerTest, AnItemLargerThanTheStagingMemoryRuns) {
  Call call({800'000});
  call.Submit(scheduler_);
  ASSERT_OK(call.Await());
  EXPECT_TRUE(call.Right());
}

TEST_F(SchedulerTest, PinnedMemoryStaysWithinItsAllowance) {
  for (const int64_t rows : {1, 20'000, 100'000, 30'000}) {
    Call call({rows});
    call.Submit(scheduler_);
    ASSERT_OK(call.Await());
    EXPECT_TRUE(call.Right());
    EXPECT_THAT(device_.staging_bytes(), testing::AllOf(testing::Gt(0), testing::Le(4 << 20)));
  }
  scheduler_.NoteFailure(absl::DataLossError("gone"));
  EXPECT_TRUE(Eventually([&] { return device_.staging_bytes() == 0; }));
}

TEST_F(SchedulerTest, RunningOutOfMemoryFailsOnlyTheItemThatDoesNotFit) {
  device_.largest_allocation = 1 << 20;
  Call call({1, 50'000, 2});
  call.Submit(scheduler_);
  EXPECT_THAT(call.Await(1), Fails(absl::StatusCode::kResourceExhausted, "out of device memory"));
  EXPECT_TRUE(call.Right(0) && call.Right(2));
  EXPECT_EQ(losses_, 0);
}

TEST_F(SchedulerTest, ALostDeviceFailsTheQueueAndAllThatFollows) {
  Block();
  Call waiting({1});
  Call later({1});
  waiting.Submit(scheduler_);
  device_.FailLaunches(absl::DataLossError("illegal address"));
  device_.Resume();
  for (Call* call : {&blocker_, &waiting, &later}) {
    if (call == &later) call->Submit(scheduler_);
    EXPECT_THAT(call->Await(), Fails(absl::StatusCode::kUnavailable, "illegal address"));
  }
  EXPECT_EQ(losses_, 1);
  EXPECT_THAT(device_.launches(), ElementsAre(1));
}

TEST_F(SchedulerTest, StepsThatRunAloneNeverOverlapABatch) {
  std::atomic<bool> stop = false;
  // How many launches had been made as each step ran.
  std::set<size_t> moments;
  auto steps = std::async(std::launch::async, [&] {
    while (!stop) {
      EXPECT_OK(scheduler_.RunAlone([&] {
        const size_t before = device_.launches().size();
        moments.insert(before);
        std::this_thread::sleep_for(std::chrono::microseconds(200));
        return before == device_.launches().size() ? absl::OkStatus()
                                                   : absl::InternalError("a batch ran");
      }));
    }
  });
  std::vector<std::future<void>> clients(6);
  for (auto& client : clients) {
    client = std::async(std::launch::async, [&] {
      for (int i = 0; i < 100; ++i) {
        Call call({1 + i, i % 20 == 0 ? 20'000 : 3});
        call.Submit(scheduler_);
        call.cancelled = i % 7 == 0;
        const absl::Status status = call.Await(1);
        EXPECT_TRUE(status.ok() ? call.Right(1) : absl::IsCancelled(status) && call.cancelled)
            << status;
      }
    });
  }
  for (auto& client : clients) client.get();
  stop = true;
  steps.get();
  EXPECT_GT(moments.size(), 1) << "no step ran between batches";
  EXPECT_EQ(scheduler_.load(), 0);
}

}  // namespace
}  // namespace quantd
