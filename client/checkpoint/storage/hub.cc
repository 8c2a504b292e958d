#include "client/checkpoint/storage/hub.h"

#include <cstring>

#include "absl/strings/strip.h"
#include "base/hub_names.h"
#include "base/json.h"
#include "base/program.h"
#include "base/status_macros.h"
#include "base/subprocess.h"
#include "client/checkpoint/storage/hub_request.h"
#include "client/checkpoint/storage/remote_object.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// The files of one commit, which never change.
class HubCommit final : public ObjectReader {
 public:
  HubCommit(std::string id, std::string commit) : id_(std::move(id)), commit_(std::move(commit)) {}

  std::string AddressOf(std::string_view key) const override { return absl::StrCat(id_, "/", key); }

  absl::StatusOr<Listing> List(const std::string& start) const override {
    Listing files;
    for (std::string query = "?recursive=true"; !query.empty();) {
      QD_ASSIGN_OR_RETURN(const HubReply reply,
                          About(id_, GetFromHub({"api/models", id_, "tree", commit_}, query)));
      const Json rows = Json::parse(reply.body, nullptr, /*allow_exceptions=*/false);
      if (!rows.is_array()) return absl::UnavailableError(id_ + ": the Hub sent no list of files");
      for (const Json& row : rows) {
        const std::string name = Text(Member(row, "path"));
        if (Member(row, "type") == "file" && name.starts_with(start))
          files[name] = {Count(Member(row, "size")), Text(Member(row, "oid"))};
      }
      query = reply.next_query;
    }
    return files;
  }

  absl::StatusOr<ObjectInfo> Head(const std::string& key) const override {
    QD_ASSIGN_OR_RETURN(const Listing files, List(key));
    if (!files.contains(key)) return absl::NotFoundError(AddressOf(key) + ": no such file");
    return files.at(key);
  }

  absl::Status Read(const std::string& key, const std::string& /*etag*/, int64_t offset,
                    int64_t bytes, void* to) const override {
    QD_ASSIGN_OR_RETURN(const HubReply reply,
                        GetFromHub({id_, "resolve", commit_, key}, "", {{offset, offset + bytes}}));
    if (std::ssize(reply.body) != bytes)
      return absl::UnavailableError("the Hub did not give the range that was asked for");
    std::memcpy(to, reply.body.data(), bytes);
    return absl::OkStatus();
  }

 private:
  const std::string id_, commit_;
};

absl::StatusOr<Subprocess> StartHf(const HubModel& model, std::vector<std::string> arguments,
                                   bool cache_only = false) {
  arguments.insert(arguments.begin(), "hf");
  // A model that is not in the cache is no error to show.
  absl::StatusOr<Subprocess> hf =
      cache_only ? Subprocess::Start(arguments, {{"HF_HUB_OFFLINE", "1"}}, /*read_errors=*/true)
                 : Subprocess::Start(arguments);
  if (hf.ok()) return hf;
  return Invalid(model.id,
                 " is not a local path, and fetching it needs the `hf` command: pip install "
                 "'huggingface_hub>=1.0'");
}

absl::StatusOr<fs::path> RunDownload(const HubModel& model, std::span<const std::string> excluded,
                                     bool cache_only, const std::function<bool()>& stop) {
  std::vector<std::string> arguments = {"download", model.id, "--quiet"};
  if (!model.revision.empty()) arguments.push_back("--revision=" + model.revision);
  for (const std::string& glob : excluded) arguments.push_back("--exclude=" + glob);
  QD_ASSIGN_OR_RETURN(Subprocess hf, StartHf(model, arguments, cache_only));
  fs::path folder;
  while (const std::optional<std::string> line = hf.ReadLine(stop)) {
    if (std::error_code ignored; fs::is_directory(*line, ignored)) folder = *line;
  }
  if (stop()) return absl::CancelledError();
  if (hf.Wait() == 0 && !folder.empty()) return folder;
  return absl::UnavailableError(
      absl::StrCat(model.id, " is not a local path, and `hf download` could not fetch it",
                   model.revision.empty() ? "" : " at revision ", model.revision));
}

}  // namespace

// "models/lama" is a slip of the finger if there is a folder "models", and must not go to the Hub.
bool LooksLikeHubId(const std::string& source) {
  std::error_code error;
  return HasFormOfHubId(source) && !fs::exists(fs::path(source).parent_path(), error) && !error;
}

absl::StatusOr<HubModel::Snapshot> HubModel::Open() const {
  QD_ASSIGN_OR_RETURN(
      const HubReply reply,
      About(absl::StrCat(id, " is not a local path, and could not be read from the Hub",
                         revision.empty() ? "" : " at revision ", revision),
            GetFromHub({"api/models", id, "revision"},
                       "/" + EscapedForUrl(revision.empty() ? "main" : revision))));
  const std::string commit = Text(Member(ParseJsonObject(reply.body).value_or(Json()), "sha"));
  if (commit.empty()) return absl::UnavailableError(id + ": the Hub named no commit");
  QD_ASSIGN_OR_RETURN(auto files, OpenPrefix(std::make_shared<HubCommit>(id, commit), ""));
  return Snapshot{commit, std::move(files)};
}

// Before 1.0 only the last --exclude counts, so a second copy of the weights would be fetched.
absl::Status HubModel::CheckFetcher(const std::function<bool()>& stop) const {
  QD_ASSIGN_OR_RETURN(Subprocess hf, StartHf(*this, {"version"}));
  while (const std::optional<std::string> line = hf.ReadLine(stop)) {
    if (std::string version; RE2::PartialMatch(*line, R"((?:^|[\s=])(0\.\d+\.\d+))", &version))
      return Invalid("the `hf` on the PATH is huggingface_hub ", version,
                     ", which is too old: pip install 'huggingface_hub>=1.0'");
  }
  return absl::OkStatus();
}

absl::StatusOr<fs::path> HubModel::Download(std::span<const std::string> excluded,
                                            const std::function<bool()>& stop) const {
  return RunDownload(*this, excluded, /*cache_only=*/false, stop);
}

absl::StatusOr<fs::path> HubModel::FindInCache(std::span<const std::string> excluded,
                                               const std::function<bool()>& stop) const {
  return RunDownload(*this, excluded, /*cache_only=*/true, stop);
}

}  // namespace quantd
