#include "client/checkpoint/model/side_files.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/status_macros.h"
#include "client/checkpoint/model/earlier_outputs.h"
#include "client/checkpoint/model/file_kinds.h"
#include "client/checkpoint/model/named_files.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;
using Entry = Directory::Entry;

// Links to folders that hold such links can multiply the files without end.
constexpr int kMostFolderLinks = 100;

// Empty unless it is a sound safetensors file.
Header HeaderOf(const Directory& directory, const fs::path& name) {
  if (name.extension() != ".safetensors") return {};
  const absl::StatusOr<File> file = directory.Open(name);
  return file.ok() ? ReadHeader(*file).value_or(Header()) : Header();
}

// Those who cannot enter a folder cannot read its files.
mode_t ModeWithin(mode_t folder) {
  return 0600 | ((folder & 0010) != 0 ? 0060 : 0) | ((folder & 0001) != 0 ? 0006 : 0);
}

bool LeadsOutside(const fs::path& real) { return !real.empty() && *real.begin() == ".."; }

// Whether a path passes through something that is left out as private.
bool IsPrivatePlace(const fs::path& real, bool is_folder) {
  for (auto part = real.begin(); part != real.end(); ++part) {
    const bool folder = is_folder || std::next(part) != real.end();
    // As if in a subfolder, where only the private kinds count.
    if (*part != ".." && *part != "." && !ReasonToLeaveOut("any" / *part, folder).empty())
      return true;
  }
  return false;
}

class Finder {
 public:
  explicit Finder(Model& model)
      : model_(model), directory_(*model.directory), parts_(FoldersOfParts(directory_)) {
    for (const auto& shard : model.shards) own_.insert(shard->name);
    own_.insert(model.index_name);
  }

  // A folder that is being walked.
  struct Place {
    fs::path name;
    // Relative to the model's real path, as are those of the folders that lead here.
    fs::path real = ".";
    std::vector<fs::path> above;
    mode_t mode = 0666;
  };

  absl::Status Walk(const Place& place) {
    QD_ASSIGN_OR_RETURN(const std::vector<Entry> entries, directory_.List(place.name));
    for (const Entry& entry : entries) {
      const mode_t mode = place.mode & (entry.mode | 0600);
      const fs::path real = entry.target.empty()
                                ? (place.real / entry.name.filename()).lexically_normal()
                                : entry.target;
      if (entry.name == kConfigName) {
        model_.config_mode = mode;
        if (!entry.target.empty() && !MayFollow(entry, real) && IsPrivatePlace(real, false) &&
            Member(model_.config, "model_type").is_null())
          faults_.Add(Invalid((model_.path / entry.name).native(),
                              " is a link to something private, and not to a model's config"));
      } else if (own_.contains(entry.name) || IsWorkspace(entry)) {
        continue;
      } else if (std::optional<LeftOut> left = Judge(entry, real, place)) {
        model_.left_out.emplace(entry.name, *std::move(left));
      } else if (entry.kind == Entry::kBrokenLink) {
        faults_.Add(
            Invalid((model_.path / entry.name).native(), " is a link to a file that is not there"));
      } else if (entry.kind == Entry::kFile) {
        model_.side_files.emplace(entry.name, mode);
      } else if (!entry.target.empty() && ++folder_links_ > kMostFolderLinks) {
        return Invalid(model_.path.native(), " has over ", kMostFolderLinks, " links to folders");
      } else {
        Place inner{entry.name, real, place.above, place.mode & ModeWithin(entry.mode)};
        inner.above.push_back(place.real);
        QD_RETURN_IF_ERROR(Walk(inner));
      }
    }
    return absl::OkStatus();
  }

  // An index goes with the files that it names.
  void DropStaleIndexes() {
    std::erase_if(model_.side_files, [&](const auto& file) {
      if (!file.first.ends_with(".index.json")) return false;
      const auto map = ReadIndex(directory_, file.first);
      const fs::path folder = fs::path(file.first).parent_path();
      if (!map.ok() || std::ranges::all_of(std::views::values(*map), [&](const std::string& name) {
            return model_.side_files.contains((folder / name).native());
          }))
        return false;
      model_.left_out[file.first] = {LeftOut::kFile, "it names files that the output lacks"};
      return true;
    });
  }

  absl::Status faults() const { return faults_.status(); }

 private:
  // A job's own hidden files are nothing of the user's.
  static bool IsWorkspace(const Entry& entry) {
    return entry.name.filename().native().starts_with(".quantd");
  }

  std::optional<LeftOut> Judge(const Entry& entry, const fs::path& real, const Place& place) const {
    const bool folder = entry.kind == Entry::kFolder;
    if (folder && (real == place.real || std::ranges::count(place.above, real) > 0))
      return LeftOut{LeftOut::kForeign, "a link to its parent"};
    const bool part = folder && parts_.contains(entry.name);
    const Twin twin = folder && !part ? TwinIn(model_, entry.name) : Twin::kNone;
    const bool unknown = entry.kind == Entry::kFile && !IsKnownModelFile(entry.name) &&
                         !IsLargeKind(entry.name, false);
    if (twin == Twin::kOutput || (unknown && IsLoneOutput(directory_, entry.name)))
      return LeftOut{LeftOut::kForeign, "another job's output"};
    const auto because = [&](std::string_view why) {
      if (!folder) return LeftOut{LeftOut::kFile, std::string(why)};
      return LeftOut{LeadsOutside(real) ? LeftOut::kForeign : LeftOut::kFolder, std::string(why)};
    };
    const std::string_view why = ReasonToLeaveOut(entry.name, folder);
    const bool hidden = entry.name.filename().native().starts_with('.');
    if (!why.empty() && (hidden || !(part || IsNamedCode(directory_, entry.name))))
      return because(why);
    if (entry.kind == Entry::kBrokenLink) return std::nullopt;
    if (entry.kind == Entry::kOther) return because("not a file");
    if ((!entry.target.empty() || LeadsOutside(real)) && !MayFollow(entry, real))
      return because(LeadsOutside(real) ? "a link that leads out of the model's folder"
                                        : "a link to something private");
    if (entry.name == "adapter_config.json" && !directory_.Has("adapter_model.safetensors") &&
        !directory_.Has("adapter_model.bin"))
      return because("its adapter's weights are not there");
    if (folder ? twin == Twin::kOriginal : IsSecondCopy(entry.name)) return because(kSecondCopy);
    return std::nullopt;
  }

  // A link could make an output of any file that this user can read. So it is followed out of the
  // folder only to a cache's blob, or to what a loader is known to need.
  bool MayFollow(const Entry& entry, const fs::path& real) const {
    if (entry.kind == Entry::kFolder)
      return !IsPrivatePlace(real, true) && (!LeadsOutside(real) || parts_.contains(entry.name));
    // Hugging Face's cache, git-annex and DVC name a file by its hash.
    static const RE2 hashed(R"((\w+-s\d+--)?[0-9a-f]{30,128}(\.\w+)*)");
    const bool blob = RE2::FullMatch(real.filename().native(), hashed);
    const bool by_name = IsKnownModelFile(entry.name);
    const bool known = by_name || IsCodeOrWeights(entry.name);
    if (blob && (known || !LeadsOutside(real) || real.parent_path().filename() == "blobs"))
      return true;
    // A model's own tokenizer is often that of a trainer's checkpoint, or of a mounted volume.
    if (real.filename() == entry.name.filename() &&
        (LeadsOutside(real) ? by_name && entry.name.filename() != kConfigName : known))
      return true;
    if (IsPrivatePlace(real, false)) return false;
    return !LeadsOutside(real) || (known && real.extension() == entry.name.extension());
  }

  // Files with the names of an output's weights would pass for them.
  bool IsSecondCopy(const fs::path& name) const {
    if (name.has_parent_path() && parts_.contains(*name.begin())) return false;
    if (name.extension() == ".gguf" ||
        RE2::FullMatch(name.native(), R"(model\.safetensors(\.index.*)?|model-\d.*\.safetensors)"))
      return true;
    const Header header = HeaderOf(directory_, name);
    // In a subfolder, a few tensors of the same names may be a part's own, as a draft model's are.
    if (name.has_parent_path() && header.tensors.size() < model_.tensors.size()) return false;
    return !header.tensors.empty() &&
           std::ranges::all_of(header.tensors, [&](const TensorEntry& tensor) {
             const SourceTensor own = model_.Find(tensor.name);
             return own && own->shape == tensor.shape;
           });
  }

  Model& model_;
  const Directory& directory_;
  const std::set<fs::path> parts_;
  // The weights and their index.
  std::set<fs::path> own_;
  int folder_links_ = 0;
  Faults faults_;
};

}  // namespace

void FindSideFiles(Model& model) {
  Finder finder(model);
  model.side_fault = finder.Walk({});
  finder.DropStaleIndexes();
  model.side_fault.Update(finder.faults());
}

}  // namespace quantd
