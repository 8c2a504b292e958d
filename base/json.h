// JSON from files that users and other tools wrote.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "nlohmann/json.hpp"

namespace quantd {

inline constexpr int kMaxJsonDepth = 64;

// Sorted keys, which stay fast with a hundred thousand of them.
using Json = nlohmann::json;
// Keys in the file's own order, for a file that is edited and written back.
using Config = nlohmann::ordered_json;

// An object in strict JSON. A repeated key is an error.
absl::StatusOr<Json> ParseJsonObject(std::string_view text);

// An object as Python and editors save it: a byte order mark, UTF-16, a repeated key (the last
// wins), and the bare words Infinity and NaN are all taken.
absl::StatusOr<Config> ParseConfig(std::string_view text);
absl::StatusOr<Config> ReadConfig(const std::filesystem::path& path);
absl::StatusOr<Config> ReadConfig(const File& file);
// Gives Infinity and NaN back as they were.
std::string DumpConfig(const Config& config);

// UTF-8 with no byte order mark, from UTF-8 or UTF-16 as Windows tools save text.
std::string DecodeText(std::string_view bytes);

// Bytes that are not UTF-8 become U+FFFD. A proto's strings must be UTF-8, and a file's name need
// not be.
inline std::string AsUtf8(std::string_view text) {
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
}

// Indented, with a last newline. Bytes that are not UTF-8 become U+FFFD.
template <class AnyJson>
std::string Dump(const AnyJson& json) {
  return json.dump(2, ' ', false, AnyJson::error_handler_t::replace) + "\n";
}

// The member, or null if `json` is not an object that has it.
template <class AnyJson>
const AnyJson& Member(const AnyJson& json, std::string_view key) {
  static const AnyJson null;
  if (!json.is_object()) return null;
  const auto found = json.find(key);
  return found == json.end() ? null : *found;
}

// The string, or an empty one if `json` is anything else.
template <class AnyJson>
std::string Text(const AnyJson& json) {
  return json.is_string() ? json.template get<std::string>() : "";
}

// The number, or -1 if `json` is not a whole number from 0 to 2^63 - 1.
template <class AnyJson>
int64_t Count(const AnyJson& json) {
  return json.is_number_integer() ? std::max<int64_t>(json.template get<int64_t>(), -1) : -1;
}

}  // namespace quantd
