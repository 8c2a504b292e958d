#include "base/program.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <new>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"

namespace quantd {
namespace {

// For the threads and the slabs of a job with a few daemons, and as much again.
constexpr size_t kLeastRoomBytes = 512 << 20;
constexpr size_t kSmallStackBytes = 1 << 20;
// More than it starts with on any host.
constexpr int kThreadsOfGrpc = 24;

bool IsLimited(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

absl::Status FitMemoryLimit() {
  // By default a thread takes 8 MiB of addresses for its stack, and 64 for an arena of its own.
  mallopt(M_ARENA_MAX, 1);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kSmallStackBytes);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
  void* room = mmap(nullptr, kLeastRoomBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room != MAP_FAILED && munmap(room, kLeastRoomBytes) == 0) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("out of memory: this needs room for ",
                                                   kLeastRoomBytes >> 20,
                                                   " MiB more; see `ulimit -v` and `ulimit -d`"));
}

void MoveToUsersFolder() {
  const char* folder = std::getenv("BUILD_WORKING_DIRECTORY");
  if (folder == nullptr) return;
  // bazelw sets this one, since it may have had to leave the folder to start Bazel.
  const char* before_bazelw = std::getenv("QUANTD_WORKING_DIRECTORY");
  // A program that a `bazel run` target starts inherits the variables, but is not in runfiles.
  if (std::filesystem::current_path().parent_path().extension() == ".runfiles") {
    std::filesystem::current_path(before_bazelw == nullptr ? folder : before_bazelw);
  }
}

// Why an exception was thrown, in words that need no memory.
const char* Explain(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr)
    return "out of memory; see `ulimit -v` and `ulimit -d`";
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  if (system != nullptr && system->code() == std::errc::resource_unavailable_try_again)
    return "cannot start a thread: out of memory or of processes; see `ulimit -v` and `ulimit -u`";
  return error.what();
}

}  // namespace

absl::Status RefuseEmptyArguments(int argc, char** argv) {
  // A list with no item is empty too.
  const auto empty = [](std::string_view text) {
    return text.find_first_not_of(", ") == std::string_view::npos;
  };
  for (int i = 1; i < argc; ++i) {
    const std::string_view argument = argv[i], before = argv[i - 1];
    const size_t equals = argument.find('=');
    if (argument.starts_with("--") && equals != std::string_view::npos &&
        empty(argument.substr(equals + 1)))
      return Invalid(argument.substr(0, equals), " has an empty value");
    if (!empty(argument)) continue;
    return before.starts_with("--") && before.find('=') == std::string_view::npos
               ? Invalid(before, " has an empty value")
               : Invalid("argument ", i, " is empty");
  }
  return absl::OkStatus();
}

std::string Variable(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? otherwise : value;
}

std::string SiblingProgram(const std::filesystem::path& built) {
  const std::filesystem::path folder =
      std::filesystem::read_symlink("/proc/self/exe").parent_path();
  for (const std::filesystem::path& path :
       {folder / built.filename(), folder.parent_path() / built}) {
    if (std::filesystem::is_regular_file(path)) return path;
  }
  return built.filename();
}

void AllowManyFiles() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::Status FitResourceLimits() {
  if (IsLimited(RLIMIT_AS) || IsLimited(RLIMIT_DATA)) QD_RETURN_IF_ERROR(FitMemoryLimit());
  const ThreadPool trial(kThreadsOfGrpc);
  return absl::OkStatus();
}

int RunProgram(std::string_view name, const std::function<absl::Status()>& body) {
  absl::Status status;
  try {
    MoveToUsersFolder();
    status = body();
  } catch (const std::exception& error) {
    status = absl::InternalError(Explain(error));
  }
  if (status.ok() && !std::cout.flush())
    status = absl::InternalError("could not write to standard output");
  if (status.ok()) return 0;
  const std::string message =
      IsInLines(status) ? std::string(status.message()) : Printable(status.message());
  for (const std::string_view line : absl::StrSplit(message, '\n'))
    std::cerr << name << ": " << Printable(line) << '\n';
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace quantd
