#include "client/checkpoint/output/target_path.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "base/status_macros.h"
#include "client/checkpoint/dialects/dialect.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

bool Within(const fs::path& inner, const fs::path& outer) {
  return std::ranges::mismatch(outer, inner).in1 == outer.end();
}

fs::path RealPath(const fs::path& path) {
  const fs::path real = fs::weakly_canonical(fs::absolute(path));
  return real.has_filename() ? real : real.parent_path();
}

// A rename across mounts is refused before its source is looked for. A bind mount has its parent's
// device, so stat would not tell.
bool IsMountPoint(const fs::path& folder) {
  const std::string absent = ".quantd-" + UniqueSuffix();
  return std::rename((folder.parent_path() / absent).c_str(), (folder / absent).c_str()) != 0 &&
         errno == EXDEV;
}

// The first file in a folder that is not `expected`. A job's hidden files are no part of it, nor is
// what a fresh file system has.
std::optional<fs::path> FindStranger(const TargetPath& target,
                                     const std::function<bool(const fs::path&)>& expected) {
  for (auto entry = fs::recursive_directory_iterator(target.real); entry != fs::end(entry);
       ++entry) {
    const fs::path name = entry->path().lexically_relative(target.real);
    if (target.in_place && (name.native().starts_with(".quantd-") || name == "lost+found")) {
      entry.disable_recursion_pending();
    } else if (!expected(name)) {
      return name;
    }
  }
  return std::nullopt;
}

}  // namespace

absl::Status CheckIsPath(std::string_view text) {
  if (std::string_view scheme; RE2::PartialMatch(text, R"(^([A-Za-z][\w+.-]*)://)", &scheme))
    return Invalid(text, ": ", scheme, ":// addresses are not supported; give a local path",
                   scheme == "s3" ? "" : " or an s3:// address");
  return absl::OkStatus();
}

bool IsOwnFile(std::string_view name) {
  return name == kIndexName || name == kConfigName || name == kModelOptConfigName ||
         RE2::FullMatch(name, R"(model(-\d+-of-\d+)?\.safetensors)");
}

bool IsReplaceable(const fs::path& name, const Model& source) {
  return IsOwnFile(name.native()) || std::ranges::binary_search(source.side_files, name) ||
         (name == kCardName && source.hub);
}

TargetPath::TargetPath(const fs::path& path)
    : shown(path),
      real(RealPath(path)),
      in_place(fs::is_directory(real) &&
               (IsMountPoint(real) || access(real.parent_path().c_str(), W_OK) != 0)) {}

absl::Status TargetPath::Check(const Model& source, bool is_folder, bool overwrite) const {
  if (Within(fs::canonical(source.path), real) ||
      std::ranges::any_of(source.shards,
                          [&](const auto& shard) { return Within(shard->file.path(), real); })) {
    return Invalid(shown.native(), ": the output would replace the source");
  }
  if (!fs::exists(real)) return absl::OkStatus();
  if (is_folder ? !fs::is_directory(real) : !fs::is_regular_file(real))
    return Invalid(shown.native(), " exists, and is not a ", is_folder ? "folder" : "file");
  if (is_folder && !in_place && fs::equivalent(real, "."))
    return Invalid(shown.native(),
                   " is the current folder, which cannot be replaced; name a new one");
  if (is_folder && !FindStranger(*this, [](const fs::path&) { return false; }))
    return absl::OkStatus();
  if (!overwrite) return Invalid(shown.native(), " exists; give --overwrite to replace it");
  if (!is_folder) return absl::OkStatus();
  // The whole folder goes, so it may hold only the kinds of file that the new one will.
  const std::optional<fs::path> stranger = FindStranger(*this, [&](const fs::path& name) {
    return fs::is_directory(real / name) || IsReplaceable(name, source);
  });
  if (!stranger) return absl::OkStatus();
  return Invalid(shown.native(), " holds ", stranger->native(),
                 ", which --overwrite would delete; move that, or remove the folder yourself");
}

absl::Status CheckReportPath(const fs::path& report, const Model& source,
                             const fs::path& destination) {
  QD_RETURN_IF_ERROR(CheckIsPath(report.native()));
  fs::path path = fs::absolute(report);
  // A report is written through links, which may lead to a file that is not there yet.
  for (int links = 0; links < 40; ++links) {
    path = fs::weakly_canonical(path.parent_path()) / path.filename();
    if (fs::exists(path) &&
        (Within(path, fs::canonical(source.path)) ||
         (fs::is_regular_file(path) && std::ranges::any_of(source.shards, [&](const auto& shard) {
            return fs::equivalent(path, shard->file.path());
          }))))
      return Invalid("--report ", report.native(), " would replace a file of the source");
    if (Within(path, RealPath(destination)))
      return Invalid("--report ", report.native(), " must be outside the output");
    if (!fs::is_symlink(path)) break;
    path = path.parent_path() / fs::read_symlink(path);
  }
  if (fs::is_directory(path)) return ErrnoStatus(EISDIR, report);
  return fs::is_directory(path.parent_path()) ? absl::OkStatus() : ErrnoStatus(ENOENT, report);
}

}  // namespace quantd
