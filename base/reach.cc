#include "base/reach.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/strip.h"
#include "base/hub_names.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> Texts(const Json& list) {
  std::vector<std::string> texts;
  for (const Json& one : list) texts.push_back(Text(one));
  return texts;
}

absl::Status Outside(std::string_view shown) {
  return Invalid(shown, shown.starts_with("s3://")
                            ? " is under no --allow-bucket of the daemon's"
                            : " is, or leads, outside every --data-root of the daemon's");
}

}  // namespace

absl::StatusOr<Reach> Reach::Of(const Rules& rules) {
  Limits limits{.hub_cache = rules.hub_cache};
  for (std::string_view text : rules.places) {
    const bool writable = !absl::ConsumeSuffix(&text, ":ro");
    QD_ASSIGN_OR_RETURN(Location location, Location::Parse(text));
    // A root that has become a link is no longer what the operator named.
    if (location.bucket().empty() && location.path() != text) continue;
    limits.places.push_back({std::move(location), writable});
  }
  std::ranges::stable_sort(limits.places, std::greater(), [](const Place& place) {
    return std::pair(place.location.path().native().size(), !place.writable);
  });
  for (const std::string& text : rules.secrets) {
    QD_ASSIGN_OR_RETURN(limits.secrets.emplace_back(), Location::ParsePath(text));
  }
  Reach reach;
  reach.limits_ = std::make_shared<const Limits>(std::move(limits));
  return reach;
}

Json Reach::AsJson() const {
  if (!is_limited()) return {};
  Json json = {
      {"places", Json::array()}, {"secrets", Json::array()}, {"hub_cache", limits_->hub_cache}};
  for (const Place& place : limits_->places)
    json["places"].push_back(place.location.shown() + (place.writable ? "" : ":ro"));
  for (const Location& secret : limits_->secrets) json["secrets"].push_back(secret.shown());
  return json;
}

absl::StatusOr<Reach> Reach::FromJson(const Json& json) {
  return Of({Texts(Member(json, "places")), Texts(Member(json, "secrets")),
             Text(Member(json, "hub_cache"))});
}

const Reach::Place* Reach::PlaceOf(const Location& location) const {
  const auto found = std::ranges::find_if(
      limits_->places, [&](const Place& place) { return location.IsWithin(place.location); });
  return found == limits_->places.end() ? nullptr : &*found;
}

absl::Status Reach::Check(const Location& location, std::string_view shown) const {
  if (PlaceOf(location) == nullptr) return Outside(shown);
  if (std::ranges::any_of(limits_->secrets,
                          [&](const Location& one) { return location.IsWithin(one); }))
    return Invalid(shown, " is the daemon's own, and no job may reach it");
  return absl::OkStatus();
}

absl::StatusOr<Location> Reach::Find(std::string_view text) const {
  QD_ASSIGN_OR_RETURN(Location location, Location::Parse(text));
  // To start it at some folder of the daemon's would give the user another file than was meant.
  if (location.bucket().empty() && !text.starts_with('/'))
    return Invalid(text,
                   ": a remote job's paths are those of the daemon's host, and must be absolute");
  QD_RETURN_IF_ERROR(Check(location, text));
  // A pipe would hold the job up for ever.
  if (std::error_code ignored; location.bucket().empty() && fs::is_other(location.path(), ignored))
    return Invalid(text, ": not a regular file");
  return location;
}

absl::Status Reach::CheckInput(std::string_view text) const {
  if (!is_limited() || !HasFormOfHubId(text)) return CheckRead(text);
  if (!limits_->hub_cache.empty()) return absl::OkStatus();
  return Invalid(text,
                 " is not an absolute path, and a Hugging Face id needs a daemon with --allow-hub");
}

absl::Status Reach::CheckRead(std::string_view text) const {
  return is_limited() ? Find(text).status() : absl::OkStatus();
}

absl::Status Reach::CheckWrite(std::string_view text) const {
  if (!is_limited()) return absl::OkStatus();
  QD_ASSIGN_OR_RETURN(const Location output, Find(text));
  const char* flag = output.bucket().empty() ? "--data-root" : "--allow-bucket";
  if (!PlaceOf(output)->writable) return Invalid(text, ": its ", flag, " is read-only");
  for (const Place& place : limits_->places) {
    if (!place.writable && place.location.IsWithin(output))
      return Invalid(text, " holds a ", flag, " that is read-only");
  }
  if (std::ranges::any_of(limits_->secrets,
                          [&](const Location& one) { return one.DependsOn(output); }))
    return Invalid(text, " holds files of the daemon's own");
  return absl::OkStatus();
}

bool Reach::MayWriteBeside(const Location& output) const {
  if (!is_limited()) return true;
  const absl::StatusOr<Location> folder = Location::ParsePath(output.path().parent_path().native());
  const Place* place = folder.ok() ? PlaceOf(*folder) : nullptr;
  // To replace a root would take it from the daemon, which holds it open.
  return place != nullptr && place->writable &&
         std::ranges::none_of(limits_->places,
                              [&](const Place& one) { return one.location.IsWithin(output); });
}

absl::Status Reach::CheckOwnCode() const {
  if (!is_limited()) return absl::OkStatus();
  return Invalid(
      "a model's own code never runs on a daemon's host, so --trust-remote-code cannot go with "
      "--remote");
}

absl::StatusOr<File> Reach::OpenToRead(const fs::path& path) const {
  if (!is_limited()) return File::OpenToRead(path);
  // First by its name, so that no error tells what is outside.
  QD_RETURN_IF_ERROR(CheckRead(path.native()));
  QD_ASSIGN_OR_RETURN(const File found, File::Open(path, O_PATH));
  QD_ASSIGN_OR_RETURN(const fs::path real, found.RealPath());
  const absl::StatusOr<Location> location = Location::ParsePath(real.native());
  if (!location.ok() || location->path() != real) return Outside(path.native());
  QD_RETURN_IF_ERROR(Check(*location, path.native()));
  QD_ASSIGN_OR_RETURN(const struct stat status, found.Stat());
  if (!S_ISREG(status.st_mode)) return Invalid(path.native(), ": not a regular file");
  return found.Reopen(O_RDONLY, path);
}

Reach Reach::WithHubCache() const {
  if (!is_limited()) return *this;
  Limits limits{.secrets = limits_->secrets};
  if (absl::StatusOr<Location> cache = Location::ParsePath(limits_->hub_cache); cache.ok())
    limits.places.push_back({*std::move(cache), /*writable=*/false});
  Reach reach;
  reach.limits_ = std::make_shared<const Limits>(std::move(limits));
  return reach;
}

std::vector<fs::path> Reach::WritableFolders() const {
  if (!is_limited()) return {"/"};
  std::vector<fs::path> folders;
  for (const Place& place : limits_->places) {
    if (place.writable && place.location.bucket().empty()) folders.push_back(place.location.path());
  }
  return folders;
}

}  // namespace quantd
