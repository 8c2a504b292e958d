#include "base/secrets.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

absl::StatusOr<std::vector<std::string>> ReadTokens(const std::filesystem::path& path) {
  QD_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 1 << 16));
  std::vector<std::string> tokens;
  for (const std::string_view line :
       absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n', absl::SkipWhitespace())) {
    if (!std::ranges::all_of(tokens.emplace_back(absl::StripAsciiWhitespace(line)),
                             absl::ascii_isgraph))
      return Invalid(path.native(), ": a token must be printable ASCII, with no spaces");
  }
  if (tokens.empty()) return Invalid(path.native(), " holds no token");
  return tokens;
}

}  // namespace

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  if (path.empty()) return "";
  QD_ASSIGN_OR_RETURN(std::string text, ReadFile(path, 1 << 24));
  if (!absl::StrContains(text, "-----BEGIN ")) return Invalid(path, " is not a PEM file");
  return text;
}

absl::StatusOr<std::shared_ptr<TokenFile>> TokenFile::Open(const std::filesystem::path& path) {
  QD_RETURN_IF_ERROR(About("--token-file", ReadTokens(path).status()));
  auto file = std::make_shared<TokenFile>();
  file->path_ = path;
  return file;
}

std::vector<std::string> TokenFile::Tokens() {
  const auto now = std::chrono::steady_clock::now();
  const std::scoped_lock lock(mutex_);
  if (tokens_.empty() || now - read_at_ > std::chrono::seconds(1)) {
    tokens_ = ReadTokens(path_).value_or(std::vector<std::string>());
    read_at_ = now;
  }
  return tokens_;
}

}  // namespace quantd
