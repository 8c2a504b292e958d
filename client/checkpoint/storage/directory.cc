#include "client/checkpoint/storage/directory.h"

#include <algorithm>
#include <cerrno>

#include "base/status_macros.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

class DiskDirectory final : public Directory {
 public:
  DiskDirectory(fs::path path, Reach reach)
      : Directory(std::move(path)), reach_(std::move(reach)) {}

  absl::StatusOr<std::vector<Entry>> List(const fs::path& folder) const override try {
    QD_RETURN_IF_ERROR(reach_.CheckRead((path() / folder).native()));
    const fs::path root = fs::canonical(path());
    std::vector<Entry> entries;
    for (const fs::directory_entry& found : fs::directory_iterator(path() / folder)) {
      std::error_code error;
      const fs::file_status status = found.status(error);
      Entry entry{folder / found.path().filename(), KindOf(status),
                  static_cast<mode_t>(status.permissions())};
      const bool is_link = found.is_symlink(error);
      // It was removed meanwhile, as another job's workspace is.
      if (entry.kind == Entry::kBrokenLink && !is_link && !Has(entry.name)) continue;
      if (is_link && entry.kind != Entry::kBrokenLink)
        entry.target = fs::canonical(found).lexically_relative(root);
      entries.push_back(std::move(entry));
    }
    std::ranges::sort(entries, {}, &Entry::name);
    return entries;
  } catch (const fs::filesystem_error& error) {
    return ErrnoStatus(error.code().value(), error.path1().empty() ? path() : error.path1());
  }

  bool Has(const fs::path& name) const override {
    std::error_code ignored;
    return fs::exists(fs::symlink_status(path() / name, ignored));
  }

  absl::StatusOr<File> Open(const fs::path& name) const override {
    return reach_.OpenToRead(path() / name);
  }

 private:
  static Entry::Kind KindOf(fs::file_status status) {
    if (!fs::exists(status)) return Entry::kBrokenLink;
    if (fs::is_directory(status)) return Entry::kFolder;
    return fs::is_regular_file(status) ? Entry::kFile : Entry::kOther;
  }

  const Reach reach_;
};

class RemoteDirectory final : public Directory {
 public:
  RemoteDirectory(std::string address, std::map<std::string, std::shared_ptr<const Remote>> files)
      : Directory(std::move(address)), files_(std::move(files)) {}

  absl::StatusOr<std::vector<Entry>> List(const fs::path& folder) const override {
    const std::string start = folder.empty() ? "" : folder.native() + "/";
    std::vector<Entry> entries;
    for (auto file = files_.lower_bound(start);
         file != files_.end() && file->first.starts_with(start); ++file) {
      const size_t slash = file->first.find('/', start.size());
      Entry entry{file->first.substr(0, slash),
                  slash == std::string::npos ? Entry::kFile : Entry::kFolder};
      if (entries.empty() || entries.back().name != entry.name) entries.push_back(std::move(entry));
    }
    return entries;
  }

  bool Has(const fs::path& name) const override { return files_.contains(name); }

  absl::StatusOr<File> Open(const fs::path& name) const override {
    const auto found = files_.find(name);
    if (found == files_.end()) return ErrnoStatus(ENOENT, path() / name);
    return File::OpenRemote(path() / name, found->second);
  }

 private:
  const std::map<std::string, std::shared_ptr<const Remote>> files_;
};

}  // namespace

std::shared_ptr<const Directory> Directory::OnDisk(fs::path path, Reach reach) {
  return std::make_shared<DiskDirectory>(std::move(path), std::move(reach));
}

std::shared_ptr<const Directory> Directory::Of(
    std::string address, std::map<std::string, std::shared_ptr<const Remote>> files) {
  return std::make_shared<RemoteDirectory>(std::move(address), std::move(files));
}

}  // namespace quantd
