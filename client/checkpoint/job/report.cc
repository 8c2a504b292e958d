#include "client/checkpoint/job/report.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/printable.h"
#include "client/checkpoint/job/page.h"

namespace quantd {

absl::Status WriteReport(const std::string& path, const Report& report) {
  const bool is_page =
      absl::EndsWithIgnoreCase(path, ".html") || absl::EndsWithIgnoreCase(path, ".htm");
  return WriteNamedFile(
      path, is_page ? PageOf(ParseJsonObject(report.json).value_or(Json())) : report.json);
}

std::string DescribeError(const Plan& plan, const std::vector<CastError>& errors) {
  CastError total;
  for (const CastError& error : errors) total += error;
  if (total.noise == 0) return "";
  const auto worst = std::ranges::min_element(errors, {}, &CastError::SqnrDb);
  return absl::StrFormat(
      "Noise:  SQNR %.1f dB%s; the worst is %s, at %.1f dB\n", total.SqnrDb(),
      std::ranges::any_of(plan.steps, &Step::Calibrated) ? " in the layers' outputs" : "",
      Printable(plan.steps[worst - errors.begin()].name), worst->SqnrDb());
}

// JSON has no infinity, so the SQNR is null at both ends.
Config ErrorAsJson(const CastError& error) {
  Config json = {{"sqnr_db", error.SqnrDb()}, {"worst_error", error.worst}};
  if (error.noise == 0) json["lossless"] = true;
  if (std::isinf(error.noise)) json["overflows"] = true;
  return json;
}

std::string DescribeVerdicts(const Plan& plan) {
  std::string text;
  for (const std::string& adaptation : plan.adaptations)
    absl::StrAppend(&text, "Adapted: ", Printable(adaptation), "\n");
  for (const Verdict& verdict : plan.verdicts) {
    absl::StrAppend(&text, "Loader: ", Printable(verdict.AsText()), "\n");
    for (const std::string& detail : verdict.Details())
      absl::StrAppend(&text, "          ", Printable(detail), "\n");
  }
  return text;
}

}  // namespace quantd
