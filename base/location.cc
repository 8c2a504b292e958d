#include "base/location.h"

#include <algorithm>
#include <cerrno>
#include <deque>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/status_macros.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// As in Linux.
constexpr size_t kMostLinks = 40;

// weakly_canonical would stop at the first part that is missing, and so pass over a link after
// "missing/..", and one whose target is not there yet.
absl::StatusOr<fs::path> Resolve(std::string_view text, std::vector<fs::path>& links) {
  std::error_code error;
  const fs::path whole = fs::absolute(text, error);
  if (error) return ErrnoStatus(error.value(), text);
  std::deque<fs::path> parts(whole.begin(), whole.end());
  fs::path real;
  while (!parts.empty()) {
    const fs::path part = std::move(parts.front());
    parts.pop_front();
    if (part.has_root_directory()) {
      real = "/";
    } else if (part == "..") {
      real = real.parent_path();
    } else if (const fs::path target = fs::read_symlink(real / part, error); !error) {
      links.push_back(real / part);
      if (links.size() > kMostLinks) return ErrnoStatus(ELOOP, text);
      parts.insert(parts.begin(), target.begin(), target.end());
    } else if (!part.empty() && part != ".") {
      real /= part;
    }
  }
  return real;
}

// Clients, proxies and stores each tidy some spellings of a key and not others, so that a listing
// and a write could reach different objects. A tidy key reaches the same ones everywhere.
absl::StatusOr<fs::path> TidyKey(std::string_view address, std::string_view key) {
  if (!RE2::FullMatch(key, R"([^\\\x00-\x1f]*)"))
    return Invalid(address,
                   " has a backslash, a control character or bytes that are not UTF-8, which "
                   "stores read differently");
  fs::path tidy;
  for (const std::string_view part : absl::StrSplit(key, '/', absl::SkipEmpty())) {
    if (part == ".." && tidy.empty()) return Invalid(address, " leads out of its bucket");
    if (part != ".") tidy = part == ".." ? tidy.parent_path() : tidy / part;
  }
  return tidy;
}

bool StartsWithParts(const fs::path& inner, const fs::path& outer) {
  return std::ranges::mismatch(outer, inner).in1 == outer.end();
}

bool IsWithinOnDisk(const fs::path& inner, const fs::path& outer) {
  if (StartsWithParts(inner, outer)) return true;
  std::error_code ignored;
  if (!fs::exists(outer, ignored)) return false;
  for (fs::path above = inner; above.has_relative_path(); above = above.parent_path()) {
    if (fs::equivalent(above, outer, ignored)) return true;
  }
  return false;
}

// Writing to a terminal or a pipe replaces nothing.
bool IsStream(const Location& location) {
  std::error_code ignored;
  return location.bucket().empty() && fs::is_other(location.shown(), ignored);
}

}  // namespace

absl::StatusOr<Location> Location::Parse(std::string_view text) {
  if (!text.starts_with("s3://")) return ParsePath(text);
  Location self;
  self.shown_ = text;
  const std::pair<std::string_view, std::string_view> sides =
      absl::StrSplit(text.substr(5), absl::MaxSplits('/', 1));
  if (!RE2::FullMatch(sides.first, R"([[:alnum:]]([\w.-]*[[:alnum:]])?)"))
    return Invalid(text, " is not an address of the form s3://BUCKET/PREFIX");
  self.bucket_ = sides.first;
  QD_ASSIGN_OR_RETURN(self.path_, TidyKey(text, sides.second));
  return self;
}

absl::StatusOr<Location> Location::ParsePath(std::string_view text) {
  if (std::string_view scheme; RE2::PartialMatch(text, R"(^([A-Za-z][\w+.-]*)://)", &scheme))
    return Invalid(text, ": ", scheme, ":// addresses are not supported; give a local path",
                   scheme == "s3" ? "" : " or an s3:// address");
  // As pathlib and its like leave an address.
  if (text.starts_with("s3:/"))
    return Invalid(text, " has lost a slash; write s3://BUCKET/PREFIX, or ./", text, " for a path");
  Location self;
  self.shown_ = text;
  QD_ASSIGN_OR_RETURN(self.path_, Resolve(text, self.links_));
  return self;
}

bool Location::IsWithin(const Location& outer) const {
  // A bucket's name may be a part of a host's, in which case does not count.
  if (!absl::EqualsIgnoreCase(bucket_, outer.bucket_)) return false;
  return bucket_.empty() ? IsWithinOnDisk(path_, outer.path_) : StartsWithParts(path_, outer.path_);
}

bool Location::DependsOn(const Location& outer) const {
  return IsWithin(outer) ||
         (outer.bucket_.empty() && std::ranges::any_of(links_, [&](const fs::path& link) {
            return IsWithinOnDisk(link.parent_path(), outer.path_);
          }));
}

absl::Status CheckApart(std::span<const NamedLocation> inputs,
                        std::span<const NamedLocation> outputs) {
  std::vector<std::pair<const NamedLocation*, Location>> written;
  for (const NamedLocation& output : outputs) {
    if (output.text.empty()) continue;
    QD_ASSIGN_OR_RETURN(Location place, Location::Parse(output.text));
    if (IsStream(place)) continue;
    for (const auto& [other, others] : written) {
      if (place.DependsOn(others) || others.IsWithin(place))
        return Invalid(output.role, " ", output.text, " must be outside ", other->role, " ",
                       other->text);
    }
    written.emplace_back(&output, std::move(place));
  }
  for (const NamedLocation& input : inputs) {
    // What cannot be parsed cannot be read, and is refused by whatever tries.
    const absl::StatusOr<Location> read = Location::Parse(input.text);
    if (input.text.empty() || !read.ok()) continue;
    for (const auto& [output, place] : written) {
      if (read->DependsOn(place) || (!input.is_folder && place.IsWithin(*read)))
        return Invalid(output->role, " ", output->text, " would replace ", input.role, ", ",
                       input.text);
    }
  }
  return absl::OkStatus();
}

}  // namespace quantd
