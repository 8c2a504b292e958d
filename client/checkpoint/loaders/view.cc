#include "client/checkpoint/loaders/view.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "client/checkpoint/model/names.h"
#include "client/checkpoint/model/table.h"

namespace quantd {

std::string_view VllmText();
std::string_view SglangText();
std::string_view TransformersText();

namespace {

const Table& TableOf(Loader loader) {
  static const std::array tables = {Table(VllmText()), Table(SglangText()),
                                    Table(TransformersText())};
  return tables[static_cast<size_t>(loader)];
}

std::string WhyUntested(Loader loader, const Json& record, const Architecture& architecture) {
  const std::string type = absl::StrCat("model_type \"", architecture.model_type(), "\"");
  if (record.is_null()) return type + " has not been tried in it";
  if (const std::string text = Text(Member(record, "text_model"));
      !text.empty() && text != architecture.table_types().back())
    return absl::StrCat(type, " has been tried in it only around ", text);
  // The engines choose their code by the class.
  const std::string& name = architecture.class_name();
  if (loader != Loader::kTransformers && !name.empty() && record.at("class") != name)
    return absl::StrCat(type, " has been tried in it only as ", Text(record.at("class")));
  return "";
}

Split SplitOf(const Json& row) {
  const Json& split = Member(row, "split");
  if (split == "rows") return Split::kRows;
  if (split == "columns") return Split::kColumns;
  if (split == "heads") return Split::kHeads;
  return split == "experts" ? Split::kExperts : Split::kNothing;
}

// `like` is a module with the numbers that the row's names take.
Built Instance(const Json& row, std::string_view like, std::vector<size_t> members) {
  Built built{.members = std::move(members),
              .by_this_name_only = row.contains("by_this_name_only"),
              .only_an_alias = row.contains("only_an_alias"),
              .split = SplitOf(row),
              .pieces = std::max<int64_t>(Count(Member(row, "pieces")), 1)};
  if (!row.contains("name")) return built;
  // A star is a number that is not the checkpoint's.
  const std::string& name =
      built.name.emplace(absl::StrReplaceAll(Numbered(Text(row.at("name")), like), {{"*", "0"}}));
  for (const Json& part : Member(row, "parts"))
    built.parts.push_back(name.substr(0, name.size() - LeafOf(name).size()) + Text(part));
  return built;
}

// Finds the rows of a record that each layer belongs to.
class Matcher {
 public:
  Matcher(const Json& record, std::span<const Layer> layers) : layers_(layers) {
    for (size_t i = 0; i < layers.size(); ++i) by_name_[NameOf(layers[i].key, i)] = i;
    for (const Json& row : Member(record, "layers")) {
      for (const Json& key : row.at("members"))
        rows_[{Text(key), row.contains("draft")}].push_back(&row);
    }
  }

  // Forms of an architecture fuse differently, so these are the rows that the model fills best.
  std::vector<std::pair<const Json*, std::vector<size_t>>> RowsOf(size_t layer) const {
    std::vector<std::pair<const Json*, std::vector<size_t>>> best;
    const auto rows = rows_.find({layers_[layer].key, layers_[layer].info.kind == Kind::kDraft});
    if (rows == rows_.end()) return best;
    std::pair<size_t, bool> most;
    for (const Json* row : rows->second) {
      std::vector<size_t> members;
      for (const Json& key : row->at("members")) {
        const auto found = by_name_.find(NameOf(Text(key), layer));
        if (found != by_name_.end()) members.push_back(found->second);
      }
      const std::pair fit(members.size(), members.size() == row->at("members").size());
      if (fit > most) most = fit, best.clear();
      if (fit == most) best.emplace_back(row, std::move(members));
    }
    return best;
  }

 private:
  std::string NameOf(std::string_view key, size_t like) const {
    return Numbered(key, layers_[like].module);
  }

  std::span<const Layer> layers_;
  std::map<std::string, size_t> by_name_;
  // By a member's key, and whether they are a draft model's.
  std::map<std::pair<std::string, bool>, std::vector<const Json*>> rows_;
};

}  // namespace

std::string_view NameOf(Loader loader) {
  return std::array{"vllm", "sglang", "transformers"}[static_cast<size_t>(loader)];
}

std::string VersionOf(Loader loader) { return TableOf(loader).json().at("loader"); }

absl::StatusOr<std::vector<Loader>> ParseLoaders(std::span<const std::string> names) {
  if (names.empty()) return std::vector<Loader>();
  std::set<Loader> loaders;
  for (const std::string_view name : absl::StrSplit(absl::StrJoin(names, ","), ',')) {
    const auto* found =
        std::ranges::find(kLoaders, absl::AsciiStrToLower(absl::StripAsciiWhitespace(name)),
                          [](Loader loader) { return NameOf(loader); });
    if (found == kLoaders.end())
      return Invalid("--for takes vllm, sglang and transformers, not \"", name, "\"");
    loaders.insert(*found);
  }
  return std::vector(loaders.begin(), loaders.end());
}

std::pair<int64_t, int64_t> Built::Share(std::span<const Layer> layers, int64_t ranks) const {
  int64_t rows = 0, columns = layers[members[0]].columns;
  for (const size_t member : members) rows += layers[member].rows;
  if (split != Split::kNothing) (split == Split::kColumns ? columns : rows) /= ranks;
  return {rows, columns};
}

View::View(Loader loader, const Architecture& architecture, std::span<const Layer> layers)
    : loader(loader) {
  const Json& record = TableOf(loader)[architecture.table_types().front()];
  untested = WhyUntested(loader, record, architecture);
  faults = &Member(record, "faults");
  kernel_faults = &Member(record, "kernel_faults");
  ends = &Member(record, "ends");
  mixes = record.contains("mixes");
  recipes = record.contains("recipes");
  needs_names = record.contains("needs_names");
  for (const Json& row : Member(record, "layers")) {
    if (!row.at("members").empty()) continue;
    const std::string key = architecture.KeyOf(Text(row.at("name")));
    if (std::ranges::count(layers, key, &Layer::key) == 0) built.push_back(Instance(row, "", {}));
  }
  const Matcher matcher(record, layers);
  const Json& unused = Member(record, "unused");
  std::set<std::pair<const Json*, size_t>> done;
  for (size_t i = 0; i < layers.size(); ++i) {
    auto rows = matcher.RowsOf(i);
    if (rows.empty() && std::find(unused.begin(), unused.end(), layers[i].key) == unused.end())
      unseen.push_back(i);
    for (auto& [row, members] : rows) {
      if (!members.empty() && done.emplace(row, members[0]).second)
        built.push_back(Instance(*row, layers[i].module, std::move(members)));
    }
  }
}

std::vector<Layer> AsRun(const View& view, std::span<const Layer> layers, int64_t ranks) {
  std::vector<Layer> run(layers.begin(), layers.end());
  for (const Built& built : view.built) {
    for (const size_t member : built.members)
      std::tie(run[member].rows, run[member].columns) = built.Share(layers, ranks);
  }
  return run;
}

std::vector<View> ViewsOf(const Architecture& architecture, std::span<const Layer> layers) {
  std::vector<View> views;
  views.reserve(kLoaders.size());
  for (const Loader loader : kLoaders) views.emplace_back(loader, architecture, layers);
  return views;
}

}  // namespace quantd
