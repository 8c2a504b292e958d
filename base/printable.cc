#include "base/printable.h"

#include <algorithm>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "re2/re2.h"

namespace quantd {
namespace {

constexpr std::string_view kLinesPayload = "quantd/lines";

}  // namespace

std::string Printable(std::string_view text) {
  static const RE2 plain(R"(\P{Cc}*)");
  std::string printable;
  while (!text.empty()) {
    std::string_view run;
    std::ignore = plain.Match(text, 0, text.size(), RE2::ANCHOR_START, &run, 1);
    absl::StrAppend(&printable, run, absl::CHexEscape(text.substr(run.size(), 1)));
    text.remove_prefix(std::min(run.size() + 1, text.size()));
  }
  return printable;
}

std::string FormatBytes(double bytes) {
  if (bytes < 1000) return absl::StrFormat("%.0f B", bytes);
  const char* unit = "kMGTP";
  bytes /= 1000;
  for (; bytes >= 999.5 && unit[1] != '\0'; ++unit) bytes /= 1000;
  return absl::StrFormat("%.3g %cB", bytes, *unit);
}

absl::Status InLines(absl::Status status) {
  status.SetPayload(kLinesPayload, absl::Cord());
  return status;
}

bool IsInLines(const absl::Status& status) { return status.GetPayload(kLinesPayload).has_value(); }

}  // namespace quantd
