#include "base/printable.h"

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"

namespace quantd {
namespace {

constexpr std::string_view kLinesPayload = "quantd/lines";

}  // namespace

std::string Printable(std::string_view text) {
  std::string printable;
  for (size_t i = 0; i < text.size(); ++i) {
    // U+0080 to U+009F are controls too.
    const bool c1 = text[i] == '\xC2' && i + 1 < text.size() && (text[i + 1] & 0xE0) == 0x80;
    if (c1 || absl::ascii_iscntrl(text[i])) {
      printable += absl::CHexEscape(text.substr(i, c1 ? 2 : 1));
      i += c1 ? 1 : 0;
    } else {
      printable += text[i];
    }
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
