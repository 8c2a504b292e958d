#include "base/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <thread>
#include <utility>

#include "base/status_macros.h"

namespace quantd {
namespace {

std::vector<char*> Pointers(const std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t i = 0; i < texts.size(); ++i) pointers[i] = const_cast<char*>(texts[i].c_str());
  return pointers;
}

std::vector<std::string> Environment(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!variables.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : variables) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

}  // namespace

absl::StatusOr<Pipe> Pipe::Open() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoStatus(errno, "pipe");
  return Pipe{{ends[0], "pipe"}, {ends[1], "pipe"}};
}

absl::StatusOr<Subprocess> Subprocess::Start(const std::vector<std::string>& arguments,
                                             const std::map<std::string, std::string>& variables,
                                             bool read_errors) {
  const std::vector<std::string> environment = Environment(variables);
  const std::vector<char*> argv = Pointers(arguments), envp = Pointers(environment);
  QD_ASSIGN_OR_RETURN(Pipe output, Pipe::Open());
  // A successful exec closes this one; a failed one sends its errno.
  QD_ASSIGN_OR_RETURN(Pipe failure, Pipe::Open());
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return ErrnoStatus(errno, arguments[0]);
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (read_errors) dup2(output.write.descriptor(), STDERR_FILENO);
    if (getppid() == parent && dup2(output.write.descriptor(), STDOUT_FILENO) >= 0)
      execvpe(argv[0], argv.data(), envp.data());
    const int error = errno;
    _exit(write(failure.write.descriptor(), &error, sizeof(error)) < 0 ? 126 : 127);
  }
  Subprocess child(pid, std::move(output.read));
  QD_RETURN_IF_ERROR(failure.write.Close());
  int error = 0;
  if (read(failure.read.descriptor(), &error, sizeof(error)) > 0)
    return absl::NotFoundError(ErrnoStatus(error, arguments[0]).message());
  return child;
}

Subprocess::Subprocess(Subprocess&& other) noexcept
    : pid_(std::exchange(other.pid_, 0)), output_(std::move(other.output_)) {}

Subprocess::~Subprocess() {
  if (pid_ == 0) return;
  kill(pid_, SIGTERM);
  // One that is stopped, or stuck, takes no notice.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  while (std::chrono::steady_clock::now() < deadline) {
    if (waitpid(pid_, nullptr, WNOHANG) != 0) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  kill(pid_, SIGKILL);
  Wait();
}

std::optional<std::string> Subprocess::ReadLine(const std::function<bool()>& stop) {
  constexpr int kPollMs = 100;
  std::string line;
  while (true) {
    if (stop && stop()) return std::nullopt;
    if (pollfd ready{output_.descriptor(), POLLIN, 0}; poll(&ready, 1, kPollMs) <= 0) continue;
    char byte = 0;
    if (TEMP_FAILURE_RETRY(read(output_.descriptor(), &byte, 1)) != 1) break;
    if (byte == '\n') return line;
    line += byte;
  }
  return line.empty() ? std::nullopt : std::optional(line);
}

int Subprocess::Wait() {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  pid_ = 0;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace quantd
