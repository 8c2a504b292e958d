#include "client/checkpoint/model/architecture.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/checkpoint/model/guesses.h"
#include "client/checkpoint/model/names.h"
#include "client/checkpoint/model/table.h"

namespace quantd {

std::string_view ArchitecturesText();
std::string_view AdditionsText();

namespace {

// In the order of their enumerations.
constexpr std::array<std::string_view, 12> kKinds = {"linear", "gate",      "router", "head",
                                                     "tied",   "embedding", "norm",   "tower",
                                                     "draft",  "conv1d",    "stack",  "other"};
constexpr std::array<std::string_view, 7> kRoles = {
    "attention", "mlp", "experts", "shared-experts", "embedding", "head", "other"};
constexpr std::array<std::string_view, 5> kLayouts = {"", "outputs-first", "inputs-first", "either",
                                                      "interleaved"};

// A name that is not listed is the last.
template <class Enum, size_t kCount>
Enum Named(const std::array<std::string_view, kCount>& names, const Json& name) {
  return static_cast<Enum>(std::find(names.begin(), names.end() - 1, Text(name)) - names.begin());
}

const Table& Generated() {
  static const Table table(ArchitecturesText());
  return table;
}

const Table& Additions() {
  static const Table table(AdditionsText());
  return table;
}

// The numbered layer that holds a module, as "model.layers.7". Empty if there is none.
std::string_view LayerOf(std::string_view module) {
  for (const std::string_view part : PartsOf(module)) {
    if (IsNumber(part)) return module.substr(0, part.end() - module.begin());
  }
  return {};
}

// The number of the first layer that only drafts tokens. Negative if the config gives none.
int64_t FirstDraftLayer(const Model& model) {
  for (const char* key :
       {"num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules"}) {
    if (Count(model.Setting(key)) > 0) return Count(model.Setting("num_hidden_layers"));
  }
  return -1;
}

}  // namespace

std::string_view NameOf(Role role) { return kRoles[static_cast<size_t>(role)]; }

Architecture::Architecture(const Model& model)
    : model_(model), model_type_(Text(Member(model.config, "model_type"))) {
  for (std::string type : {model_type_, Text(Member(model.TextConfig(), "model_type"))}) {
    if (Additions()[type].contains("like")) type = Additions()[type].at("like");
    if (std::ranges::count(table_types_, type) > 0 || (type.empty() && !table_types_.empty()))
      continue;
    table_types_.push_back(type);
    AddRows(Additions()[type]);
    AddRows(Generated()[type]);
  }
  if (const Config& classes = Member(model.config, "architectures"); !classes.empty())
    class_name_ = Text(classes.front());
  known_ = !Generated()[table_types_[0]].is_null();
  if (!Addition("layout").is_null()) stacking_ = Named<Stacking>(kLayouts, Addition("layout"));

  const int64_t first_draft = FirstDraftLayer(model);
  for (const auto& [name, tensor] : model.tensors) {
    nested_ |= InTextModel(name);
    if (const std::string_view experts = ExpertsOf(name); !experts.empty())
      experts_.emplace(experts);
    const std::string_view layer = LayerOf(name);
    int64_t number = 0;
    if (absl::SimpleAtoi(LeafOf(layer), &number) && TowerOf(layer).empty() &&
        ((first_draft > 0 && number >= first_draft) || LeafOf(ModuleOf(name)) == "eh_proj"))
      drafts_.emplace(layer);
  }
}

void Architecture::AddRows(const Json& entry) {
  for (const Json& wrapper : Member(entry, "wrappers")) wrappers_.insert(Text(wrapper));
  if (!entry.contains("modules")) return;
  const auto& rows = entry.at("modules").get_ref<const Json::object_t&>();
  for (const auto& [key, row] : rows) {
    rows_.emplace(key, &row);
    if (row.contains("layout")) stacking_ = Named<Stacking>(kLayouts, row.at("layout"));
    loads_apart_ |= row.contains("loads_apart");
  }
  // transformers can save a model under the names that it holds it by.
  for (const auto& [key, row] : rows) {
    for (const Json& loaded : Member(row, "loads_as")) rows_.emplace(Text(loaded), &row);
  }
}

const Json& Architecture::Addition(std::string_view key) const {
  const Json& own = Member(Additions()[table_types_.front()], key);
  return own.is_null() ? Member(Additions()[table_types_.back()], key) : own;
}

std::string Architecture::KeyOf(std::string_view module) const {
  while (!WithoutFirstPart(module).empty() &&
         wrappers_.contains(module.substr(0, module.find('.'))))
    module = WithoutFirstPart(module);
  return PatternOf(module);
}

const Json* Architecture::RowOf(std::string_view module) const {
  const auto found = rows_.find(KeyOf(module));
  return found == rows_.end() ? nullptr : found->second;
}

std::string_view Architecture::TowerOf(std::string_view module) const {
  const std::string key = KeyOf(module);
  for (size_t end = 0; end != std::string::npos;) {
    end = key.find('.', end + 1);
    const auto row = rows_.find(std::string_view(key).substr(0, end));
    if (row != rows_.end() && row->second->at("kind") == "tower" &&
        !absl::StrContains(row->first, '#'))
      return row->first;
  }
  return GuessTower(module);
}

bool Architecture::IsDraft(std::string_view module) const {
  return drafts_.contains(LayerOf(module)) || HasDraftName(module);
}

ModuleInfo Architecture::Describe(std::string_view module, const Shape& shape) const {
  ModuleInfo info = LookUp(module, shape);
  const int64_t width = Count(model_.Setting("hidden_size"));
  // Other tables have a row for each position, or a token's inputs for every layer.
  if (shape.size() == 2 && shape[0] == Count(model_.Setting("vocab_size")) && !IsNumbered(module) &&
      (width <= 0 || shape[1] == width)) {
    if (info.kind == Kind::kEmbedding) info.role = Role::kEmbedding;
    if (info.kind == Kind::kHead) info.role = Role::kHead;
  }
  return info;
}

Tie Architecture::tie() const {
  if (Member(model_.config, "is_encoder_decoder") == true) return Tie::kFast;
  const Config& outer = Member(model_.config, kTieKey);
  if ((outer.is_null() ? model_.Setting(kTieKey) : outer) == false) return Tie::kNone;
  return class_name_.ends_with("ForCausalLM") && &model_.TextConfig() == &model_.config &&
                 std::ranges::count(Heads(), kUsualHead) > 0
             ? Tie::kLoose
             : Tie::kFast;
}

ModuleInfo Architecture::LookUp(std::string_view module, const Shape& shape) const {
  if (IsDraft(module)) return {Kind::kDraft};
  const Json* row = RowOf(module);
  if (row == nullptr && !TowerOf(module).empty()) return {Kind::kTower};
  for (const auto& [ending, addition] :
       Additions().json().at("endings").get_ref<const Json::object_t&>()) {
    if (EndsWithParts(module, ending)) row = &addition;
  }
  if (row == nullptr || (row->at("kind") == "stack") != (shape.size() == 3)) {
    if (nested_ && !known_ && !InTextModel(module) && LeafOf(module) != "lm_head")
      return {.kind = Kind::kTower, .guessed = true};
    return Guess(module, shape, Count(model_.Setting("vocab_size")), experts_);
  }
  const Json& holds = Member(*row, "holds");
  const std::string_view by_name =
      shape.size() == 3 ? Guess(module, shape, -1, experts_).holds : "";
  return {.kind = Named<Kind>(kKinds, row->at("kind")),
          .role = Named<Role>(kRoles, Member(*row, "role")),
          .reshaped = row->contains("reshaped"),
          .float8_at_least = row->contains("float8_at_least"),
          .holds = holds.is_null() ? by_name : holds.get_ref<const std::string&>()};
}

std::vector<std::string> Architecture::LoadedNames(std::string_view module) const {
  std::vector<std::string> names;
  if (const Json* row = RowOf(module)) {
    for (const Json& key : Member(*row, "loads_as")) names.push_back(Numbered(Text(key), module));
  }
  return names;
}

std::vector<std::string> Architecture::Heads() const {
  std::vector<std::string> heads;
  for (const auto& [key, row] : rows_) {
    if (row->at("kind") == "head") heads.push_back(key);
  }
  return heads;
}

std::vector<std::string> Architecture::TiedModules() const {
  std::vector<std::string> keys = {"lm_head"}, modules;
  for (const auto& [key, row] : rows_) {
    const Json& kind = row->at("kind");
    if (kind == "head" || kind == "tied" || kind == "embedding") keys.push_back(key);
  }
  for (const std::string& key : keys) {
    if (key.find('#') != std::string::npos) continue;
    modules.push_back(key);
    for (const std::string& wrapper : wrappers_) modules.push_back(absl::StrCat(wrapper, ".", key));
  }
  return modules;
}

std::string Architecture::StackName(std::string_view experts, std::string_view holds) const {
  const std::string own = absl::StrCat(experts, ".", holds);
  const Json* stack = RowOf(own);
  for (const auto& [key, row] : rows_) {
    if (row != stack || LeafOf(key) == holds) continue;
    // One with another name lies in the experts or beside them, and is mostly a module's weight.
    const bool inside = LeafOf(ModuleOf(key)) == LeafOf(experts);
    return absl::StrCat(inside ? experts : ModuleOf(experts), ".", LeafOf(key),
                        key.ends_with("weight") ? "" : ".weight");
  }
  return own;
}

}  // namespace quantd
