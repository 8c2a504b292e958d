#include "base/landlock.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

#include "base/file.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

// The toolchain's kernel headers are older than Landlock.
constexpr int kCreateRuleset = 444, kAddRule = 445, kRestrictSelf = 446;
constexpr int kAskVersion = 1, kRuleOfPath = 1;
constexpr uint64_t kWriteFile = 1 << 1, kTruncate = 1 << 14;
// To remove and to make each kind of file, and to move one to another folder.
constexpr uint64_t kChangeFolder = 0x3FF0;
// Before this one, no file could be moved to another folder.
constexpr int kOldestVersion = 2;
constexpr int kVersionOfTruncate = 3;

struct [[gnu::packed]] PathRule {
  uint64_t allowed;
  int32_t descriptor;
};

int64_t Version() { return syscall(kCreateRuleset, nullptr, 0, kAskVersion); }

}  // namespace

absl::Status CheckLandlock() {
  if (Version() >= kOldestVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "jobs are confined with Landlock, which needs Linux 5.19 or later with `landlock` in "
      "/sys/kernel/security/lsm, and no seccomp profile that forbids it");
}

absl::Status LimitWrites(std::span<const std::filesystem::path> folders,
                         std::span<const std::filesystem::path> devices) {
  QD_RETURN_IF_ERROR(CheckLandlock());
  const uint64_t of_files = kWriteFile | (Version() >= kVersionOfTruncate ? kTruncate : 0);
  const uint64_t all = of_files | kChangeFolder;
  const File rules(static_cast<int>(syscall(kCreateRuleset, &all, sizeof(all), 0)), "Landlock");
  if (rules.descriptor() < 0) return ErrnoStatus(errno, rules.path());
  for (const auto& [paths, allowed] : {std::pair(folders, all), std::pair(devices, of_files)}) {
    for (const std::filesystem::path& path : paths) {
      const absl::StatusOr<File> file = File::Open(path, O_PATH);
      if (!file.ok()) continue;
      const PathRule rule{allowed, file->descriptor()};
      if (syscall(kAddRule, rules.descriptor(), kRuleOfPath, &rule, 0) != 0)
        return About("Landlock", ErrnoStatus(errno, path));
    }
  }
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      syscall(kRestrictSelf, rules.descriptor(), 0) != 0)
    return ErrnoStatus(errno, rules.path());
  return absl::OkStatus();
}

}  // namespace quantd
