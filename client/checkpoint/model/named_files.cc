#include "client/checkpoint/model/named_files.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostBytes = 16 << 20;
constexpr char kModulesName[] = "modules.json";

std::string TextOf(const Directory& directory, const fs::path& name) {
  const absl::StatusOr<File> file = directory.Open(name);
  return file.ok() ? ReadFile(*file, kMostBytes).value_or("") : "";
}

}  // namespace

std::set<fs::path> FoldersOfParts(const Directory& directory) {
  std::set<fs::path> folders = {"additional_chat_templates"};
  for (const Json& module :
       Json::parse(TextOf(directory, kModulesName), nullptr, /*allow_exceptions=*/false))
    folders.insert(Text(Member(module, "path")));
  return folders;
}

bool IsNamedCode(const Directory& directory, const fs::path& name) {
  if (name.extension() != ".py") return false;
  const std::string module = RE2::QuoteMeta(name.stem().native());
  // As "module.Class" or "owner/model--module.Class".
  const RE2 in_config(absl::StrCat(R"((?:"|--))", module, R"(\.[A-Z]\w*")"));
  const RE2 in_code(absl::StrCat(R"((?m)^\s*from\s+\.(?:\s+import\b.*\b)?)", module, R"(\b)"));
  return std::ranges::any_of(
      directory.List(name.parent_path()).value_or(std::vector<Directory::Entry>()),
      [&](const Directory::Entry& entry) {
        const bool code = entry.name.extension() == ".py";
        const bool config =
            entry.name.native().ends_with("config.json") || entry.name == kModulesName;
        return (code || config) && entry.kind == Directory::Entry::kFile &&
               RE2::PartialMatch(TextOf(directory, entry.name), code ? in_code : in_config);
      });
}

}  // namespace quantd
