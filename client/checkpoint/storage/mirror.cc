#include "client/checkpoint/storage/mirror.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/storage/remote_object.h"
#include "client/checkpoint/dialects/dialect.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// By the folders' paths. For the thread that opens models.
std::map<std::string, std::string>& Addresses() {
  static auto* const addresses = new std::map<std::string, std::string>;
  return *addresses;
}

struct Mirror {
  std::unique_ptr<TemporaryFolder> folder;
  std::map<fs::path, std::shared_ptr<const Remote>> remotes;

  absl::Status Add(const Store& store, const std::string& name, const Store::Object& object) {
    const fs::path relative = name;
    if (relative.is_absolute() || relative.lexically_normal().native() != name ||
        *relative.begin() == "..")
      return Invalid(store.AddressOf(name), " has a name that no file can have");
    const fs::path path = folder->path() / relative;
    std::error_code ignored;
    fs::create_directories(path.parent_path(), ignored);
    QD_ASSIGN_OR_RETURN(const File file, File::Create(path));
    QD_RETURN_IF_ERROR(file.Resize(object.size));
    remotes[path] = std::make_shared<RemoteObject>(store, name, object);
    if (relative.filename() != kConfigName && name != kIndexName && name != kModelOptConfigName &&
        name != kCardName)
      return absl::OkStatus();
    QD_ASSIGN_OR_RETURN(const File remote, Open(path));
    remotes.erase(path);
    return CopyFile(remote, file);
  }

  absl::StatusOr<File> Open(const fs::path& path) const {
    const auto found = remotes.find(path);
    return found == remotes.end() ? File::OpenToRead(path) : File::OpenRemote(path, found->second);
  }
};

absl::Status Fill(const File& stand_in) {
  if (stand_in.remote() == nullptr) return absl::OkStatus();
  QD_ASSIGN_OR_RETURN(const File file, File::Open(stand_in.path(), O_WRONLY));
  return CopyFile(stand_in, file);
}

}  // namespace

absl::StatusOr<Model> OpenInBucket(std::string_view address) {
  QD_ASSIGN_OR_RETURN(Store store, Store::Open(address));
  std::string lone;
  if (address.ends_with(".safetensors")) std::tie(store, lone) = store.Split();
  QD_ASSIGN_OR_RETURN(auto objects, store.List(lone));
  std::erase_if(objects, [&](const auto& object) {
    return lone.empty() ? object.first.starts_with(".quantd") : object.first != lone;
  });
  if (objects.empty()) return Invalid(address, ": there is no such object or prefix");
  const auto mirror = std::make_shared<Mirror>();
  QD_ASSIGN_OR_RETURN(mirror->folder, TemporaryFolder::Create());
  const fs::path& folder = mirror->folder->path();
  Addresses()[folder] = absl::StripSuffix(store.AddressOf(), "/");
  for (const auto& [name, object] : objects) QD_RETURN_IF_ERROR(mirror->Add(store, name, object));
  return Model::Open(lone.empty() ? folder : folder / lone,
                     [mirror](const fs::path& path) { return mirror->Open(path); });
}

absl::Status Download(const Model& model) {
  for (const auto& shard : model.shards) QD_RETURN_IF_ERROR(Fill(shard->file));
  for (const fs::path& name : model.side_files) {
    QD_ASSIGN_OR_RETURN(const File file, model.open(model.path / name));
    QD_RETURN_IF_ERROR(Fill(file));
  }
  return absl::OkStatus();
}

std::string WithAddresses(std::string_view text) { return absl::StrReplaceAll(text, Addresses()); }

}  // namespace quantd
