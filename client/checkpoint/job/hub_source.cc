#include "client/checkpoint/job/hub_source.h"

#include "base/status_macros.h"
#include "client/checkpoint/model/file_kinds.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<Model> OpenInPlace(const HubModel& hub,
                                  const absl::StatusOr<HubModel::Snapshot>& snapshot) {
  QD_RETURN_IF_ERROR(snapshot.status());
  QD_ASSIGN_OR_RETURN(Model model, Model::Open(snapshot->files));
  model.hub = {hub.id, snapshot->commit};
  return model;
}

// Each by its own name. In a glob for `hf`, a star would reach into subfolders too.
std::vector<std::string> GlobsOfLargeLeftOut(const Model& model) {
  std::vector<std::string> globs;
  for (const auto& [name, left] : model.left_out) {
    const bool is_folder = !model.directory->Has(name);
    if (!IsLargeKind(name, is_folder)) continue;
    RE2::GlobalReplace(&globs.emplace_back(name), R"([*?\[])", R"([\0])");
    if (is_folder) globs.back() += "/*";
  }
  return globs;
}

}  // namespace

absl::StatusOr<Model> ReadOnHub(const HubModel& hub, const Reach& reach, Observer& observer) {
  absl::StatusOr<Model> model = OpenInPlace(hub, hub.Open());
  if (!absl::IsUnavailable(model.status())) return model;
  const absl::StatusOr<fs::path> cached =
      hub.FindInCache(GlobsOfLargeKinds(), [&] { return observer.ShouldStop(); });
  if (!cached.ok()) return model;
  return Model::Open(*cached, reach);
}

absl::StatusOr<Model> FetchFromHub(const HubModel& hub, const Reach& reach, Observer& observer) {
  const auto stop = [&] { return observer.ShouldStop(); };
  QD_RETURN_IF_ERROR(hub.CheckFetcher(stop));
  BeginStage(observer, v1::JobStage::KIND_FETCH, 0, hub.id);
  const absl::StatusOr<HubModel::Snapshot> snapshot = hub.Open();
  const absl::StatusOr<Model> there = OpenInPlace(hub, snapshot);
  if (there.ok()) {
    QD_ASSIGN_OR_RETURN(const fs::path folder, hub.Download(GlobsOfLargeLeftOut(*there), stop));
    QD_ASSIGN_OR_RETURN(Model model, Model::Open(folder, reach));
    model.left_out.insert(there->left_out.begin(), there->left_out.end());
    return model;
  }
  // As for `hf` itself, what is in the cache needs neither the Hub nor a token.
  const HubModel cached{hub.id, snapshot.ok() ? snapshot->commit : hub.revision};
  absl::StatusOr<fs::path> folder = cached.FindInCache(GlobsOfLargeKinds(), stop);
  // `hf` may have a way to the Hub that this program lacks.
  if (!folder.ok() && (!snapshot.ok() || absl::IsUnavailable(there.status())))
    folder = hub.Download({}, stop);
  if (!folder.ok()) return there.status();
  return Model::Open(*folder, reach);
}

}  // namespace quantd
