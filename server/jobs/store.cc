#include "server/jobs/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "absl/log/log.h"
#include "base/json.h"
#include "base/status_macros.h"
#include "google/protobuf/util/json_util.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr char kRecordName[] = "job.json", kResultName[] = "result.json", kSocketName[] = "socket";
// A daemon that has just been killed may take this long to let go.
constexpr std::chrono::seconds kLockTime(3);

absl::Status Write(const fs::path& path, const google::protobuf::Message& message) {
  std::string text;
  QD_RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(
      message, &text, {.add_whitespace = true, .preserve_proto_field_names = true}));
  QD_RETURN_IF_ERROR(ReplaceFile(path, text));
  return SyncFolder(path.parent_path());
}

absl::StatusOr<JobRecord> ReadRecord(const fs::path& folder) {
  QD_ASSIGN_OR_RETURN(const std::string text, ReadFile(folder / kRecordName, INT32_MAX));
  QD_ASSIGN_OR_RETURN(const Json json, ParseJsonObject(text));
  if (Count(Member(json, "version")) > JobStore::kVersion)
    return Invalid("a later release of quantd stored it");
  JobRecord record;
  // An option that is not known is an error, and is never passed over.
  QD_RETURN_IF_ERROR(google::protobuf::util::JsonStringToMessage(text, &record));
  if (record.version() < 1 || record.job().id() != folder.filename() || !record.job().has_spec() ||
      record.job().state() < v1::Job::STATE_QUEUED ||
      record.job().state() > v1::Job::STATE_CANCELLED)
    return Invalid("it is not a job's");
  return record;
}

JobRecord Unreadable(const std::string& id, const absl::Status& why) {
  JobRecord record;
  v1::Job& job = *record.mutable_job();
  job.set_id(id);
  job.set_state(v1::Job::STATE_FAILED);
  job.mutable_result()->set_code(static_cast<int>(absl::StatusCode::kDataLoss));
  job.mutable_result()->set_message(
      AsUtf8(absl::StrCat("the record of job ", id, " cannot be read: ", why.message())));
  LOG(ERROR) << job.result().message();
  return record;
}

}  // namespace

fs::path JobStore::FolderIn(const std::string& state_dir) {
  return fs::absolute(state_dir) / "jobs";
}

absl::StatusOr<JobStore> JobStore::Open(const std::string& state_dir) {
  std::error_code error;
  fs::create_directories(state_dir, error);
  if (error) return ErrnoStatus(error.value(), state_dir);
  const fs::path folder = FolderIn(state_dir);
  // Whoever could enter it could use the socket.
  if ((mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) || chmod(folder.c_str(), 0700) != 0)
    return ErrnoStatus(errno, folder);
  QD_RETURN_IF_ERROR(SyncFolder(state_dir));
  JobStore store;
  QD_ASSIGN_OR_RETURN(store.folder_, File::Open(folder, O_PATH | O_DIRECTORY));
  QD_ASSIGN_OR_RETURN(store.path_, store.folder_.RealPath());
  QD_ASSIGN_OR_RETURN(store.lock_, File::Open(folder / "lock", O_RDWR | O_CREAT));
  const auto deadline = std::chrono::steady_clock::now() + kLockTime;
  while (flock(store.lock_.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK)
      return About("it needs a file system with locks", ErrnoStatus(errno, folder));
    if (std::chrono::steady_clock::now() > deadline)
      return absl::UnavailableError(absl::StrCat("another daemon is using ", state_dir));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return store;
}

std::string JobStore::ListenAddress() const {
  return absl::StrCat("unix:/proc/self/fd/", folder_.descriptor(), "/", kSocketName);
}

// A process works in scratch/tmp.
std::string JobStore::AddressFromScratch() { return absl::StrCat("unix:../../../", kSocketName); }

absl::StatusOr<std::vector<JobRecord>> JobStore::Load() const try {
  std::vector<JobRecord> records;
  for (const fs::path& folder : std::vector<fs::path>(fs::directory_iterator(path_), {})) {
    const std::string id = folder.filename();
    if (!RE2::FullMatch(id, "[0-9a-f]{16}")) continue;
    if (std::error_code error; !fs::exists(folder / kRecordName, error) && !error) {
      Remove(id);
      continue;
    }
    absl::StatusOr<JobRecord> record = ReadRecord(folder);
    if (record.ok()) {
      for (const char* name : {kRecordName, kResultName})
        RemoveUnfinishedReplacements(folder / name);
      if (HasEnded(record->job())) RemoveScratch(id);
    }
    records.push_back(record.ok() ? *std::move(record) : Unreadable(id, record.status()));
  }
  return records;
} catch (const fs::filesystem_error& error) {
  return ErrnoStatus(error.code().value(), path_);
}

absl::Status JobStore::Add(const JobRecord& record) const {
  const fs::path folder = path_ / record.job().id();
  if (mkdir(folder.c_str(), 0700) != 0) return ErrnoStatus(errno, folder);
  absl::Status status = Save(record);
  if (status.ok()) status = SyncFolder(path_);
  if (!status.ok()) Remove(record.job().id());
  return status;
}

absl::Status JobStore::Save(const JobRecord& record) const {
  return Write(path_ / record.job().id() / kRecordName, record);
}

absl::Status JobStore::SaveResult(const std::string& id, const v1::JobResult& result) const {
  return Write(path_ / id / kResultName, result);
}

absl::StatusOr<v1::JobResult> JobStore::ReadResult(const std::string& id) const {
  QD_ASSIGN_OR_RETURN(const std::string text, ReadFile(path_ / id / kResultName, INT32_MAX));
  v1::JobResult result;
  QD_RETURN_IF_ERROR(
      google::protobuf::util::JsonStringToMessage(text, &result, {.ignore_unknown_fields = true}));
  return result;
}

void JobStore::Remove(const std::string& id) const {
  std::error_code ignored;
  fs::remove(path_ / id / kRecordName, ignored);
  fs::remove_all(path_ / id, ignored);
}

void JobStore::RemoveScratch(const std::string& id) const {
  std::error_code ignored;
  fs::remove_all(ScratchOf(id), ignored);
}

}  // namespace quantd
