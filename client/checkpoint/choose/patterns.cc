#include "client/checkpoint/choose/patterns.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "proto/job_spec.h"

namespace quantd {
namespace {

// What someone who wrote a glob, or only a name's last parts, probably meant.
std::string Meant(std::string_view text) {
  if (absl::ConsumePrefix(&text, "re:") && !text.starts_with('*')) return absl::StrCat(".*", text);
  text = absl::StripPrefix(absl::StripSuffix(text, ".weight"), "*");
  return ".*" + absl::StrReplaceAll(RE2::QuoteMeta(text), {{R"(\*)", ".*"}, {R"(\?)", "."}});
}

std::string Hint(const RE2& meant, std::string_view flag) {
  return absl::StrCat("; a pattern matches from the start of a name, so try ", flag, " ",
                      Quoted("re:" + meant.pattern()));
}

bool Begins(std::string_view module, const RE2& regex) {
  return regex.ok() && RE2::Consume(&module, regex);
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
        list.patterns_.emplace_back(text, std::make_unique<RE2>(regex, RE2::Quiet),
                                    std::make_unique<RE2>(Meant(text), RE2::Quiet));
    if (!pattern.regex->ok()) {
      return Invalid(flag, " ", text, ": ", pattern.regex->error(),
                     text.starts_with("re:*") ? Hint(*pattern.meant, flag) : "");
    }
  }
  return list;
}

bool Patterns::Covers(std::string_view module) {
  bool covered = false;
  for (Pattern& pattern : patterns_) {
    if (Begins(module, *pattern.regex)) covered = pattern.used = true;
    if (!pattern.used && !pattern.meant_matches)
      pattern.meant_matches = Begins(module, *pattern.meant);
  }
  return covered;
}

void Patterns::Excuse(std::string_view module) {
  for (Pattern& pattern : patterns_) pattern.used |= pattern.text == module;
}

absl::Status Patterns::CheckAllUsed() const {
  for (const Pattern& pattern : patterns_) {
    if (!pattern.used)
      return Invalid(flag_, " ", pattern.text, " matches no module",
                     pattern.meant_matches ? Hint(*pattern.meant, flag_) : "");
  }
  return absl::OkStatus();
}

}  // namespace quantd
