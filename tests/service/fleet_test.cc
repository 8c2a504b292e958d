// The C++ client, with more than one daemon or with one that misbehaves.
#include <cstring>

#include "client/client.h"
#include "client/lease.h"
#include "tests/service/fixture.h"

namespace quantd {
namespace {

using Code = absl::StatusCode;

class FleetTest : public ServiceTest {
 protected:
  // The fixture's own daemon is the second.
  void SetUp() override {
    Start({});
    first_ = std::move(daemon_);
    first_device_ = devices_[0];
    Start({});
  }

  std::vector<std::string> Servers() const { return {first_->addresses()[0], unix_->address()}; }

  std::unique_ptr<Daemon> first_;
  TestDevice* first_device_ = nullptr;
};

TEST_F(FleetTest, AJobInARegionGoesToTheDaemonOfItsLease) {
  ASSERT_OK_AND_ASSIGN(const Client client, Client::Connect({.servers = Servers()}));
  const std::array memories = {first_device_->Export("handle", 256),
                               devices_[0]->Export("handle", 256)};
  Lease first(*client.fleet().connections()[0]), second(*unix_);
  std::vector<Job> jobs;
  for (Lease* lease : {&first, &second}) {
    std::memset(memories[jobs.size()], 0x3F, 128);
    ASSERT_OK_AND_ASSIGN(const std::string region, lease->Register("GPU-0", "handle"));
    jobs.push_back(
        {"w",
         {{Op::kQuantize, FormatOf<MxFp8>()}, Window::Whole(2, 32)},
         {Place{InRegion{region, 0}}, Place{InRegion{region, 128}}, Place{InRegion{region, 192}}}});
  }
  ASSERT_OK(client.Run(jobs));
  for (const uint8_t* memory : memories)
    EXPECT_EQ(std::string(memory + 128, memory + 192), std::string(64, '\x7C'));

  jobs[0].places[kData] = jobs[1].places[kData];
  EXPECT_THAT(client.Run(jobs), IsRefused("different daemons"));
  jobs[0].places[kData] = {InRegion{"unknown"}};
  EXPECT_THAT(client.Run(jobs), Fails(Code::kNotFound, "no such region"));
}

TEST_F(FleetTest, ACallThatADaemonCancelsMovesAndMayThenWait) {
  ASSERT_OK_AND_ASSIGN(const Fleet fleet, Fleet::Open(Servers(), 1, {}));
  const auto* draining = &fleet.connections()[0]->stub();
  int busy = 3;
  const auto body = [&](Call& call) {
    if (&call.stub() == draining) return absl::CancelledError("shutting down");
    return busy-- > 0 ? absl::ResourceExhaustedError("busy") : absl::OkStatus();
  };
  for (int i = 0; i < 2; ++i) EXPECT_OK(fleet.Send(body, std::chrono::minutes(1)));
  EXPECT_EQ(fleet.losses(), 1);
  EXPECT_THAT(fleet.Send([](Call&) { return absl::CancelledError("shutting down"); }, {}),
              Fails(Code::kUnavailable, "lost the daemon"));
}

TEST_F(FleetTest, WithEveryDaemonLostEachIsTriedAgain) {
  ASSERT_OK_AND_ASSIGN(const Fleet fleet, Fleet::Open(Servers(), 1, {}));
  const auto* dead = &fleet.connections()[0]->stub();
  bool back = false;
  const auto body = [&](Call& call) {
    return &call.stub() != dead && std::exchange(back, true) ? absl::OkStatus()
                                                             : absl::UnavailableError("gone");
  };
  EXPECT_OK(fleet.Send(body, std::chrono::minutes(1)));
}

TEST_F(ServiceTest, ProgressCanEndARunThatNoDaemonAnswers) {
  ASSERT_OK_AND_ASSIGN(const Client client, Client::Connect({.servers = {tcp_->address()}}));
  for (TestDevice* device : devices_) device->Hold();
  std::array<uint8_t, 97> bytes{};
  Job job{
      "w",
      {{Op::kQuantize, FormatOf<MxFp8>()}, Window::Whole(1, 32)},
      {Place{InMemory{bytes.data()}}, Place{InMemory{&bytes[64]}}, Place{InMemory{&bytes[96]}}}};
  const auto progress = [&](int64_t /*bytes*/) {
    return devices_[0]->held() + devices_[1]->held() > 0 ? absl::CancelledError("enough")
                                                         : absl::OkStatus();
  };
  EXPECT_THAT(client.Run({&job, 1}, progress), Fails(Code::kCancelled, "enough"));
  EXPECT_EQ(devices_[0]->held() + devices_[1]->held(), 1);
}

TEST_F(ServiceTest, AFileWithOtherBytesAtTheSamePathAndTimeIsNotShared) {
  Start({.max_message_bytes = 1 << 20, .max_queued_bytes = 1 << 20});
  ASSERT_OK_AND_ASSIGN(const Client client,
                       Client::Connect({.servers = {unix_->address()}, .calls_in_flight = 2}));
  const std::filesystem::path path = std::filesystem::canonical(folder_.path()) / "model";
  // The client keeps the file that it opened, and the daemon finds the one that took its place.
  const auto shares = [&](const std::string& ours, const std::string& theirs) {
    EXPECT_OK(ReplaceFile(path, ours));
    const File file = File::OpenToRead(path).value();
    const auto time = std::filesystem::last_write_time(path);
    EXPECT_OK(ReplaceFile(path, theirs));
    std::filesystem::last_write_time(path, time);
    return client.Shares({.file = &file, .modified_ns = ModifiedNs(file.Stat().value())}, false);
  };
  EXPECT_TRUE(shares("", ""));
  for (const size_t size : {1, 4097, 1 << 20, (1 << 20) + 4095, 3'000'001}) {
    std::string bytes(size, '\0');
    for (size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(i * 7 + i / 4096);
    EXPECT_TRUE(shares(bytes, bytes)) << size;
    EXPECT_FALSE(shares(bytes, bytes.substr(0, size - 1))) << size;
    for (const size_t place : {size_t{0}, size * 2 / 3, size - 1}) {
      std::string other = bytes;
      // A large file is sampled, so a difference must be longer than the gaps.
      const size_t length = size > 2 << 20 ? 8192 : 1;
      for (size_t i = place; i < std::min(place + length, size); ++i) other[i] ^= 0x10;
      EXPECT_FALSE(shares(bytes, other)) << place << " of " << size;
    }
  }
}

}  // namespace
}  // namespace quantd
