#include "client/checkpoint/job/journal.h"

#include "absl/strings/escaping.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

constexpr int kJournalVersion = 1;

Json AsJson(const Manifest& manifest) {
  const auto rows = [](const std::vector<Manifest::Entry>& entries) {
    Json list = Json::array();
    // JSON holds only UTF-8, and a file's name need not be that.
    for (const Manifest::Entry& entry : entries)
      list.push_back({{"name", absl::CEscape(entry.name)}, {"fingerprint", entry.fingerprint}});
    return list;
  };
  return {{"weights", rows(manifest.weights)},
          {"others", rows(manifest.others)},
          {"job", manifest.job},
          {"contents", manifest.contents}};
}

Manifest ManifestFrom(const Json& json) {
  const auto entries = [&](const char* key) {
    std::vector<Manifest::Entry> list;
    for (const Json& row : Member(json, key)) {
      Manifest::Entry& entry = list.emplace_back("", Text(Member(row, "fingerprint")));
      std::ignore = absl::CUnescape(Text(Member(row, "name")), &entry.name);
    }
    return list;
  };
  return {.weights = entries("weights"),
          .others = entries("others"),
          .job = Text(Member(json, "job")),
          .contents = Text(Member(json, "contents"))};
}

}  // namespace

absl::StatusOr<Journal> Journal::Open(const std::filesystem::path& path) {
  Journal journal;
  journal.path_ = path;
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return journal;
  QD_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, INT64_MAX));
  Json notes = ParseJsonObject(text).value_or(Json());
  if (Member(notes, "version") == kJournalVersion) journal.notes_ = std::move(notes);
  return journal;
}

absl::Status Journal::Note(const Json& more) {
  if (path_.empty()) return absl::OkStatus();
  notes_.update(more);
  notes_["version"] = kJournalVersion;
  QD_RETURN_IF_ERROR(ReplaceFile(path_, Dump(notes_)));
  return SyncFolder(path_.parent_path());
}

absl::Status Journal::WillKeepStatistics(const std::string& destination) {
  return Note({{"destination", destination}, {"is_folder", true}, {"statistics", true}});
}

std::optional<Milestones> Journal::Follow(Output& output, const std::string& destination,
                                          bool is_folder,
                                          const std::function<Report(const Written&)>& report,
                                          const std::string& report_file) {
  if (path_.empty()) return std::nullopt;
  const auto begin = [=, this, &output](const Manifest& manifest) {
    // The source or the release has changed, or the file is one that no two runs share.
    const Manifest earlier = ManifestFrom(Member(notes_, "manifest"));
    if (earlier.job != manifest.job) {
      if (!earlier.job.empty() && !IsInherited()) output.Clear(earlier);
      notes_["inherited"] = output.HasWorkOf(manifest);
    }
    return Note({{"destination", destination},
                 {"is_folder", is_folder},
                 {"manifest", AsJson(manifest)},
                 {"publishing", nullptr}});
  };
  const auto publish = [=, this, &output](const Written& written) {
    const Report said = report(written);
    return Note({{"publishing",
                  {{"stamps", output.Stamps()},
                   {"report", said.json},
                   {"text", said.text},
                   {"report_file", report_file}}}});
  };
  return Milestones{begin, publish};
}

absl::StatusOr<std::unique_ptr<Output>> Journal::OpenOutput(const JobContext& job) const {
  return job.OpenOutput(Text(Member(notes_, "destination")), Member(notes_, "is_folder") == true,
                        /*overwrite=*/false);
}

absl::StatusOr<std::optional<Report>> Journal::Recover(const JobContext& job) const {
  const Json& publishing = Member(notes_, "publishing");
  if (publishing.is_null()) return std::nullopt;
  QD_ASSIGN_OR_RETURN(const auto output, OpenOutput(job));
  QD_ASSIGN_OR_RETURN(
      const bool published,
      output->HasPublished(ManifestFrom(Member(notes_, "manifest")), Member(publishing, "stamps")));
  if (!published) return std::nullopt;
  output->Clear(ManifestFrom(Member(notes_, "manifest")));
  if (Member(notes_, "is_folder") == true) output->DropStatistics();
  Report report{Text(Member(publishing, "report")), Text(Member(publishing, "text"))};
  if (const std::string file = Text(Member(publishing, "report_file")); !file.empty()) {
    QD_RETURN_IF_ERROR(job.resources.reach.CheckWrite(file));
    RemoveUnfinishedReplacements(file);
    report.status = WriteReport(file, report);
  }
  return report;
}

absl::Status Journal::Clear(const JobContext& job) const {
  if (!notes_.contains("destination")) return absl::OkStatus();
  QD_ASSIGN_OR_RETURN(const auto output, OpenOutput(job));
  if (IsInherited()) {
    job.observer.OnWarning(Text(notes_["destination"]) +
                           " keeps its unfinished files, since another run had begun them");
  } else if (notes_.contains("manifest") && !output->Clear(ManifestFrom(notes_["manifest"]))) {
    job.observer.OnWarning(Text(notes_["destination"]) +
                           " may be partly written, so the job's finished files are kept; the same "
                           "command finishes it");
  } else if (notes_.contains("statistics")) {
    output->DropStatistics();
  }
  return absl::OkStatus();
}

}  // namespace quantd
