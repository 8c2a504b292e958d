#include "base/json.h"

#include <iconv.h>

#include <array>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_replace.h"
#include "base/file.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

constexpr int64_t kMaxConfigBytes = 16 << 20;
// A config's keys are searched in order, so reading n of them costs n^2.
constexpr size_t kMaxConfigKeys = 50000;

// Python writes these though JSON has no such numbers. Inside a Config they are strings that begin
// with a NUL.
constexpr std::array<std::string_view, 3> kBareWords = {"-Infinity", "Infinity", "NaN"};

std::string Disguised(std::string_view word) { return absl::StrCat(R"("\u0000)", word, "\""); }

// A pass that builds nothing, and finds what the parser proper would not refuse or could not bear.
class Checker final : public nlohmann::json_sax<Json> {
 public:
  explicit Checker(bool strict) : strict_(strict) {}

  const std::string& problem() const { return problem_; }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return Enter(); }
  bool start_array(size_t /*size*/) override { return Enter(); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }

  bool key(string_t& key) override {
    if (!keys_.back().insert(key).second && strict_)
      problem_ = absl::StrCat("the key \"", key, "\" is repeated");
    if (!strict_ && keys_.back().size() > kMaxConfigKeys)
      problem_ = absl::StrCat("an object is over the limit of ", kMaxConfigKeys, " keys");
    return problem_.empty();
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view text = error.what();
    problem_ = absl::StrCat("not valid JSON: ", text.substr(text.find("] ") + 2, 200));
    return false;
  }

 private:
  bool Enter() {
    keys_.emplace_back();
    if (keys_.size() > kMaxJsonDepth)
      problem_ = absl::StrCat("JSON nested deeper than the limit of ", kMaxJsonDepth);
    return problem_.empty();
  }

  bool Leave() {
    keys_.pop_back();
    return true;
  }

  const bool strict_;
  std::vector<absl::flat_hash_set<std::string>> keys_;
  std::string problem_;
};

template <class AnyJson>
absl::StatusOr<AnyJson> ParseObject(std::string_view text, bool strict) {
  Checker checker(strict);
  if (!Json::sax_parse(text, &checker)) return Invalid(checker.problem());
  AnyJson json = AnyJson::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return Invalid("not a JSON object");
  return json;
}

std::string DisguiseBareWords(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    const auto* word =
        std::ranges::find_if(kBareWords, [&](std::string_view w) { return text.starts_with(w); });
    if (!in_string && word != kBareWords.end()) {
      result += Disguised(*word);
      text.remove_prefix(word->size());
      continue;
    }
    if (text[0] == '"') in_string = !in_string;
    const std::string_view taken = text.substr(0, text[0] == '\\' ? 2 : 1);
    result += taken;
    text.remove_prefix(taken.size());
  }
  return result;
}

}  // namespace

std::string DecodeText(std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return std::string(bytes.substr(3));
  if (!bytes.starts_with("\xFF\xFE") && !bytes.starts_with("\xFE\xFF")) return std::string(bytes);
  std::string from(bytes), text(2 * bytes.size(), '\0');
  char *in = from.data(), *out = text.data();
  size_t in_left = from.size(), out_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  const size_t converted = iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  // Bytes that are not UTF-16 are left for the parser to refuse.
  return converted == static_cast<size_t>(-1) ? from : text.substr(0, text.size() - out_left);
}

absl::StatusOr<Json> ParseJsonObject(std::string_view text) {
  return ParseObject<Json>(text, /*strict=*/true);
}

absl::StatusOr<Config> ParseConfig(std::string_view text) {
  return ParseObject<Config>(DisguiseBareWords(DecodeText(text)), /*strict=*/false);
}

absl::StatusOr<Config> ReadConfig(const std::filesystem::path& path) {
  QD_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  return ReadConfig(file);
}

absl::StatusOr<Config> ReadConfig(const File& file) {
  QD_ASSIGN_OR_RETURN(const std::string text, ReadFile(file, kMaxConfigBytes));
  return About(file.path().native(), ParseConfig(text));
}

std::string DumpConfig(const Config& config) {
  std::string text = Dump(config);
  for (const std::string_view word : kBareWords)
    absl::StrReplaceAll({{Disguised(word), word}}, &text);
  return text;
}

}  // namespace quantd
