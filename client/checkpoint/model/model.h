// A checkpoint, known from its headers alone.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "client/checkpoint/model/safetensors.h"
#include "client/checkpoint/storage/directory.h"

namespace quantd {

struct Shard {
  // In the model's directory.
  std::string name;
  // On disk, it is opened by its real path, with no symbolic link in it.
  File file;
  int64_t modified_ns = 0;
  Header header;

  // Fails if the file has been changed since it was opened.
  absl::Status CheckUnchanged() const;
};

struct SourceTensor {
  const Shard* shard = nullptr;
  const TensorEntry* entry = nullptr;
  // Owns `entry` if that is a part of a stored tensor, and not in the shard's header.
  std::shared_ptr<const TensorEntry> part;

  explicit operator bool() const { return entry != nullptr; }
  const TensorEntry* operator->() const { return entry; }
  // For a small tensor of BF16, F16, F32 or F8_E8M0.
  absl::StatusOr<std::vector<float>> ReadFloats() const;
};

inline constexpr std::string_view kLoneName = "model.safetensors";
inline constexpr std::string_view kIndexName = "model.safetensors.index.json";
inline constexpr std::string_view kConfigName = "config.json";
inline constexpr std::string_view kCardName = "README.md";
// How quantd's note on a card ends. The source's text follows, if it has any.
inline constexpr std::string_view kCardNoteEnd =
    " The source's licence applies. Any text below is the original's card: its scores and examples "
    "are not of this checkpoint.\n\n";
// In a config, the file that transformers reads in place of the first two.
inline constexpr std::string_view kWeightsKey = "transformers_weights";
// In a header's metadata, the marks of the lone files that quantd writes.
inline constexpr char kCastKey[] = "quantd.cast", kStatisticsKey[] = "quantd.statistics";

// A file or a folder beside the weights that is no part of the model.
struct LeftOut {
  enum Kind : uint8_t {
    kFile,
    kFolder,
    // What an earlier job wrote there, or a link to a folder elsewhere. A job may replace it.
    kForeign,
  };
  Kind kind;
  std::string why;
};

// A model on the Hugging Face Hub.
struct HubOrigin {
  std::string id, commit;
};

struct Model {
  // What the user named.
  std::filesystem::path path;
  bool is_folder = false;
  // Holds its files. The names below are relative to it.
  std::shared_ptr<const Directory> directory;
  std::vector<std::unique_ptr<Shard>> shards;
  std::map<std::string, SourceTensor, std::less<>> tensors;
  // Null if there is none.
  Config config;
  // Empty if there is none.
  std::string index_name;
  // The files that an output gets a copy of, and the most that each copy's mode may allow.
  std::map<std::string, mode_t, std::less<>> side_files;
  mode_t config_mode = 0666;
  std::map<std::string, LeftOut> left_out;
  // Why the side files could not all be found, as for a link that leads nowhere.
  absl::Status side_fault;
  // Tensors that the index leaves out, or puts in another file.
  std::vector<std::string> misfiled;
  // Set if it is on the Hub, or in Hugging Face's cache.
  std::optional<HubOrigin> hub;

  int64_t TensorBytes() const;

  // `path` is a folder or one safetensors file. Every fault of the headers and the index is
  // reported at once, a line each.
  static absl::StatusOr<Model> Open(const std::filesystem::path& path, const Reach& reach = {});
  // The same for all of `directory`, or with `lone`, for its file of that name.
  static absl::StatusOr<Model> Open(std::shared_ptr<const Directory> directory,
                                    const std::string& lone = "");
  // The same for one file that is open already.
  static absl::StatusOr<Model> Of(File file);

  SourceTensor Find(std::string_view name) const;
  // Whether its tensors only modify another model's.
  bool IsAdapter() const;
  // The text model's part of the config, which may be all of it.
  const Config& TextConfig() const;
  // A setting of the model, or of its text model.
  const Config& Setting(std::string_view key) const;
};

// The JSON of an index: tensors' names to files' names.
absl::StatusOr<std::map<std::string, std::string>> ReadIndex(const Directory& directory,
                                                             std::string_view name);

// Gathers faults, so that all of them are reported before any work starts.
class Faults {
 public:
  void Add(const absl::Status& status);
  absl::Status status() const;

 private:
  absl::StatusCode code_ = absl::StatusCode::kOk;
  std::vector<std::string> lines_;
};

}  // namespace quantd
