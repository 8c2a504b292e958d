#include "client/checkpoint/choose/patterns.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/job/spec.h"

namespace quantd {
namespace {

// What someone who wrote a glob, or only a name's last parts, probably meant.
std::string Hint(std::string_view text, std::string_view flag) {
  const bool is_expression = absl::ConsumePrefix(&text, "re:");
  if (is_expression && text.starts_with(".*")) return "";
  std::string meant = absl::StrCat("re:.*", text);
  if (!is_expression || text.starts_with('*')) {
    text = absl::StripPrefix(absl::StripSuffix(text, ".weight"), "*");
    meant = "re:.*" + absl::StrReplaceAll(RE2::QuoteMeta(text), {{R"(\*)", ".*"}, {R"(\?)", "."}});
  }
  return absl::StrCat("; a pattern matches from the start of a name, so try ", flag, " ",
                      Quoted(meant));
}

}  // namespace

absl::StatusOr<Patterns> Patterns::Parse(std::span<const std::string> patterns,
                                         std::string_view flag) {
  Patterns list;
  list.flag_ = flag;
  for (const std::string& text : patterns) {
    const std::string regex =
        text.starts_with("re:") ? text.substr(3)
                                : RE2::QuoteMeta(absl::StripSuffix(text, ".weight")) + R"((\.|$))";
    const Pattern& pattern =
        list.patterns_.emplace_back(text, std::make_unique<RE2>(regex, RE2::Quiet));
    if (!pattern.regex->ok()) {
      return Invalid(flag, " ", text, ": ", pattern.regex->error(),
                     text.starts_with("re:*") ? Hint(text, flag) : "");
    }
  }
  return list;
}

bool Patterns::Covers(std::string_view module) {
  bool covered = false;
  for (Pattern& pattern : patterns_) {
    if (std::string_view rest = module; RE2::Consume(&rest, *pattern.regex))
      covered = pattern.used = true;
  }
  return covered;
}

absl::Status Patterns::CheckAllUsed() const {
  for (const Pattern& pattern : patterns_) {
    if (!pattern.used)
      return Invalid(flag_, " ", pattern.text, " matches no module", Hint(pattern.text, flag_));
  }
  return absl::OkStatus();
}

}  // namespace quantd
