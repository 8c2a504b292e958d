#include "client/checkpoint/job/source.h"

#include <cerrno>
#include <iostream>
#include <set>

#include "base/status_macros.h"
#include "client/checkpoint/storage/mirror.h"
#include "client/checkpoint/storage/s3_store.h"
#include "client/checkpoint/model/side_files.h"
#include "client/checkpoint/output/target_path.h"
#include "base/subprocess.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// "models/lama" is a slip of the finger if there is a folder "models", and must not go to the Hub.
bool LooksLikeHubId(const std::string& source) {
  return RE2::FullMatch(source, R"(\w[\w.-]*/\w[\w.-]*)") && !source.ends_with(".safetensors") &&
         !fs::exists(fs::path(source).parent_path());
}

absl::StatusOr<fs::path> ResolveSource(const std::string& source, const std::string& revision) {
  std::error_code error;
  if (fs::exists(source, error)) return source;
  QD_RETURN_IF_ERROR(CheckIsPath(source));
  if (error || !LooksLikeHubId(source)) return ErrnoStatus(error ? error.value() : ENOENT, source);

  std::cerr << "Fetching " << source << " from Hugging Face\n";
  std::vector<std::string> arguments = {"hf", "download", source, "--quiet"};
  if (!revision.empty()) arguments.push_back("--revision=" + revision);
  // runs/ has training logs.
  arguments.insert(arguments.end(), {"--exclude", "runs/*"});
  for (const std::string_view glob : SecondCopyGlobs()) {
    arguments.insert(arguments.end(), {"--exclude", std::string(glob)});
  }
  absl::StatusOr<Subprocess> download = Subprocess::Start(arguments);
  if (!download.ok())
    return Invalid(source,
                   " is not a local path, and fetching it needs the `hf` command: pip install "
                   "huggingface_hub");
  fs::path folder;
  while (const std::optional<std::string> line = download->ReadLine()) {
    if (fs::is_directory(*line, error)) folder = *line;
  }
  if (download->Wait() != 0 || folder.empty())
    return absl::UnavailableError(
        absl::StrCat(source, " is not a local path, and `hf download` could not fetch it",
                     revision.empty() ? "" : " at revision ", revision));
  return folder;
}

}  // namespace

absl::StatusOr<Model> OpenSource(const std::string& source, const std::string& revision) {
  if (std::error_code ignored;
      !revision.empty() && (fs::exists(source, ignored) || IsBucketAddress(source)))
    return Invalid("--revision is for a Hugging Face id, and ", source, " is not one");
  if (IsBucketAddress(source)) return OpenInBucket(source);
  QD_ASSIGN_OR_RETURN(const fs::path path, ResolveSource(source, revision));
  return Model::Open(path);
}

std::vector<std::string> ReadOnlyRoots(const Plan& plan) {
  std::set<std::string> roots;
  for (const Shard* shard : plan.Shards()) {
    if (shard->file.remote() == nullptr)
      roots.insert(shard->file.path().parent_path().native() + ":ro");
  }
  return {roots.begin(), roots.end()};
}

}  // namespace quantd
