#include "server/jobs/process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "base/status_macros.h"
#include "base/subprocess.h"
#include "google/protobuf/util/json_util.h"
#include "server/jobs/secrets.h"
#include "server/jobs/store.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kTimeToStop(3);
constexpr int kPollMs = 50;
// More is held than is shown, so that the cut leaves no part of a credential.
constexpr size_t kShownOutputBytes = 4 << 10, kHeldOutputBytes = 64 << 10;

// Every process of a try holds the lock, in which its group's id is written. That id is given to no
// other process while one of them lives.
absl::StatusOr<File> TakeLock(const JobTry& attempt) {
  QD_ASSIGN_OR_RETURN(File lock, File::Open(attempt.scratch / "lock", O_RDWR | O_CREAT));
  // A process that is being started has a copy of every descriptor for a moment.
  const Clock::time_point impatient = Clock::now() + std::chrono::seconds(1);
  for (bool killed = false; flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0;) {
    if (errno != EWOULDBLOCK) return ErrnoStatus(errno, lock.path());
    if (attempt.should_stop())
      return absl::CancelledError("a process of an earlier try has not ended");
    if (pid_t group = 0; !killed && Clock::now() > impatient &&
                         absl::SimpleAtoi(ReadFile(lock, 32).value_or(""), &group) && group > 1)
      killed = kill(-group, SIGKILL) == 0;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  QD_RETURN_IF_ERROR(lock.Resize(0));
  return lock;
}

absl::StatusOr<File> OrderFor(const JobTry& attempt, const fs::path& temporary) {
  Json order = {{"reach", attempt.reach.AsJson()},
                {"server", JobStore::AddressFromScratch()},
                {"daemon", getpid()},
                {"scratch", attempt.scratch},
                {"temporary", temporary},
                {"gpu", attempt.gpu}};
  if (attempt.spec) {
    std::string spec;
    QD_RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(*attempt.spec, &spec));
    order["spec"] = spec;
  }
  return File::CreateInMemory(Dump(order));
}

// `files` become its descriptors, from 0. A fork would hold up every cast while it copied the
// daemon's page tables.
absl::StatusOr<pid_t> Spawn(const std::string& program, const std::array<const File*, 4>& files) {
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  for (int number = 0; const File* file : files)
    posix_spawn_file_actions_adddup2(&actions, file->descriptor(), number++);
  sigset_t none, all;
  sigemptyset(&none);
  sigfillset(&all);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  std::string name = program, command = "run-stored";
  const std::array<char*, 3> arguments = {name.data(), command.data(), nullptr};
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, name.c_str(), &actions, &attributes, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error == 0) return pid;
  return About("the daemon cannot start quantctl, which must be beside it or on its PATH",
               ErrnoStatus(error, program));
}

// It stays a zombie, so that its group's id stays taken.
bool HasExited(pid_t pid) {
  siginfo_t info{};
  return waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

// The daemon is a subreaper, so those whose parents have died are its children.
std::string EndGroup(pid_t pid) {
  kill(-pid, SIGKILL);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  while (TEMP_FAILURE_RETRY(waitpid(-pid, nullptr, 0)) > 0) {
  }
  return WIFEXITED(status) ? absl::StrCat("exited with code ", WEXITSTATUS(status))
                           : absl::StrCat("was ended by signal ", WTERMSIG(status));
}

class Listener {
 public:
  Listener(const JobTry& attempt, const File& events, const File& errors)
      : attempt_(attempt),
        pipes_{{{events.descriptor(), POLLIN, 0}, {errors.descriptor(), POLLIN, 0}}} {}

  // Returns whether there was anything to read.
  bool Listen(int milliseconds) {
    // With both closed, the process is about to exit.
    if (pipes_[0].fd < 0 && pipes_[1].fd < 0) milliseconds = std::min(milliseconds, 1);
    if (poll(pipes_.data(), pipes_.size(), milliseconds) <= 0) return false;
    size_t searched = line_.size();
    Read(pipes_[0], line_);
    for (size_t end = 0; (end = line_.find('\n', searched)) != std::string::npos; searched = 0) {
      Take(std::string_view(line_).substr(0, end));
      line_.erase(0, end + 1);
    }
    Read(pipes_[1], output_);
    if (output_.size() > kHeldOutputBytes) output_.erase(0, output_.size() - kHeldOutputBytes);
    return true;
  }

  bool has_result() const { return result_.has_value(); }

  TryEnd End(std::string how) {
    const std::string output = redact_(output_);
    return {std::move(result_), std::move(how),
            AsUtf8(output.substr(output.size() - std::min(output.size(), kShownOutputBytes)))};
  }

 private:
  void Read(pollfd& pipe, std::string& text) {
    if (pipe.revents == 0) return;
    const ssize_t count = TEMP_FAILURE_RETRY(read(pipe.fd, buffer_.data(), buffer_.size()));
    if (count > 0) {
      text.append(buffer_.data(), count);
    } else {
      pipe.fd = -1;
    }
  }

  void Take(std::string_view line) {
    v1::JobEvent event;
    if (!google::protobuf::util::JsonStringToMessage(line, &event, {.ignore_unknown_fields = true})
             .ok())
      return;
    if (event.has_warning()) event.set_warning(redact_(event.warning()));
    if (!event.has_result()) {
      attempt_.on_event(event);
      return;
    }
    // A report quotes no store's or library's words.
    event.mutable_result()->set_message(redact_(event.result().message()));
    result_ = std::move(*event.mutable_result());
  }

  const JobTry& attempt_;
  const Redactor redact_;
  std::array<pollfd, 2> pipes_;
  std::vector<char> buffer_ = std::vector<char>(64 << 10);
  std::string line_, output_;
  std::optional<v1::JobResult> result_;
};

}  // namespace

absl::StatusOr<TryEnd> RunTry(const JobTry& attempt) {
  const fs::path temporary = attempt.scratch / "tmp";
  std::error_code error;
  fs::create_directory(attempt.scratch, error);
  if (error) return ErrnoStatus(error.value(), attempt.scratch);
  QD_ASSIGN_OR_RETURN(const File lock, TakeLock(attempt));
  fs::remove_all(temporary, error);
  fs::create_directory(temporary, error);
  if (error) return ErrnoStatus(error.value(), temporary);
  const absl::Cleanup clear = [&] { fs::remove_all(temporary, error); };

  QD_ASSIGN_OR_RETURN(const File order, OrderFor(attempt, temporary));
  QD_ASSIGN_OR_RETURN(Pipe events, Pipe::Open());
  QD_ASSIGN_OR_RETURN(Pipe errors, Pipe::Open());
  QD_ASSIGN_OR_RETURN(const pid_t pid,
                      Spawn(attempt.program, {&order, &events.write, &errors.write, &lock}));
  events.write = File();
  errors.write = File();
  // On a full disk, a later daemon can only wait for the group to end.
  const std::string group = absl::StrCat(pid);
  lock.Write(0, std::ssize(group), group.data()).IgnoreError();

  Listener listener(attempt, events.read, errors.read);
  Clock::time_point deadline = Clock::time_point::max();
  while (!listener.has_result() && !HasExited(pid) && Clock::now() < deadline) {
    if (deadline == Clock::time_point::max() && attempt.should_stop()) {
      kill(pid, SIGTERM);
      deadline = Clock::now() + kTimeToStop;
    }
    listener.Listen(kPollMs);
  }
  std::string how = EndGroup(pid);
  while (listener.Listen(0)) {
  }
  return listener.End(std::move(how));
}

}  // namespace quantd
