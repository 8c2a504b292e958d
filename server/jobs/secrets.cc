#include "server/jobs/secrets.h"

#include <unistd.h>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/hub_names.h"
#include "base/json.h"
#include "base/program.h"
#include "re2/re2.h"

namespace quantd {
namespace {

// A shorter one would be found in ordinary words.
constexpr size_t kShortestSecret = 6;

std::vector<std::string> CredentialFiles() {
  const std::string aws = Variable("HOME") + "/.aws";
  std::vector<std::string> files = {HubTokenFile(),
                                    HubHome() + "/stored_tokens",
                                    Variable("HOME") + "/.netrc",
                                    Variable("AWS_SHARED_CREDENTIALS_FILE", aws + "/credentials"),
                                    Variable("AWS_CONFIG_FILE", aws + "/config"),
                                    Variable("AWS_WEB_IDENTITY_TOKEN_FILE"),
                                    Variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")};
  std::erase(files, "");
  return files;
}

}  // namespace

std::vector<std::string> CredentialPaths() {
  std::vector<std::string> paths = CredentialFiles();
  paths.push_back(Variable("HOME") + "/.aws");
  return paths;
}

Redactor::Redactor() {
  static const RE2 named(R"((?i)\s*(?:aws|hf|hugging)\w*(?:token|_key|_key_id)\s*=\s*(\S+)\s*)");
  static const RE2 in_address(R"(://[^/:@\s]*:([^/@\s]+)@)");
  static const RE2 alone(R"(\s*([^\s\[=#]\S*)\s*)");
  std::string_view secret;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (RE2::FullMatch(*entry, named, &secret) || RE2::PartialMatch(*entry, in_address, &secret))
      Add(secret);
  }
  for (const std::string& path : CredentialFiles()) {
    const std::string text = ReadFile(path, 1 << 20).value_or("");
    if (RE2::FullMatch(text, alone, &secret)) Add(secret);
    for (const std::string_view line : absl::StrSplit(text, '\n')) {
      if (RE2::FullMatch(line, named, &secret)) Add(secret);
    }
  }
}

void Redactor::Add(std::string_view secret) {
  if (secret.size() >= kShortestSecret) replacements_.emplace_back(secret, "[hidden]");
}

std::string Redactor::operator()(std::string_view text) const {
  return AsUtf8(absl::StrReplaceAll(text, replacements_));
}

}  // namespace quantd
