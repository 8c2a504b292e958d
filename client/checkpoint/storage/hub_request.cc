#include "client/checkpoint/storage/hub_request.h"

#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/hub_names.h"
#include "base/program.h"
#include "base/status_macros.h"
#include "client/checkpoint/storage/certificates.h"
#include "curl/curl.h"
#include "re2/re2.h"

namespace quantd {
namespace {

constexpr int kTries = 3;
constexpr int64_t kMaxPageBytes = 64 << 20;

bool IsOn(const char* variable) { return RE2::FullMatch(Variable(variable), "(?i)1|on|yes|true"); }

std::string Token() {
  if (IsOn("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  const std::string stored = ReadFile(HubTokenFile(), 1 << 16).value_or("");
  return std::string(
      absl::StripAsciiWhitespace(Variable("HF_TOKEN", Variable("HUGGING_FACE_HUB_TOKEN", stored))));
}

// Takes the part of a body that was asked for, even from a mirror that ignores the range.
struct Receiver {
  CURL* curl;
  std::optional<Remote::Range> range;
  int64_t seen = 0;
  std::string body;

  int64_t wanted() const { return range ? range->end - range->begin : kMaxPageBytes; }

  static size_t Take(char* bytes, size_t /*one*/, size_t count, void* context) {
    auto& self = *static_cast<Receiver*>(context);
    long code = 0;
    curl_easy_getinfo(self.curl, CURLINFO_RESPONSE_CODE, &code);
    const int64_t start = self.range && code == 200 ? self.range->begin : 0;
    std::string_view piece(bytes, count);
    piece.remove_prefix(std::clamp<int64_t>(start - self.seen, 0, std::ssize(piece)));
    self.seen += static_cast<int64_t>(count);
    self.body += piece.substr(0, self.wanted() - self.body.size());
    return self.seen > start + self.wanted() ? 0 : count;
  }
};

std::string HeaderOf(CURL* curl, const char* name) {
  curl_header* header = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value
                                                                                 : "";
}

absl::Status StatusOf(CURL* curl) {
  long code = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
  if (code == 200 || code == 206) return absl::OkStatus();
  const std::string said = absl::StrCat("HTTP ", code, " ", HeaderOf(curl, "X-Error-Code"));
  const std::string_view text = absl::StripTrailingAsciiWhitespace(said);
  if (code == 404 || code == 410) return Invalid("there is no such model or revision (", text, ")");
  if (code == 401 || code == 403 || code == 451)
    return Invalid("it is gated, private or missing (", text,
                   "); check the id, ask for access on its page, and run `hf auth login`");
  return absl::UnavailableError(text);
}

absl::StatusOr<HubReply> Get(const std::string& url, std::optional<Remote::Range> range) {
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* const curl = handle.get();
  if (curl == nullptr) return absl::InternalError("libcurl did not start");
  Receiver receiver{curl, range};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "quantd");
  // libcurl does not take the token along to another host.
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 10L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, 30L);
  curl_easy_setopt(curl, CURLOPT_CAINFO, TrustedCertificates({}).c_str());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Receiver::Take);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &receiver);
  if (const std::string token = Token(); !token.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token.c_str());
  }
  if (range)
    curl_easy_setopt(curl, CURLOPT_RANGE, absl::StrCat(range->begin, "-", range->end - 1).c_str());
  // The second is the receiver's own stop.
  if (const CURLcode code = curl_easy_perform(curl); code != CURLE_OK && code != CURLE_WRITE_ERROR)
    return absl::UnavailableError(curl_easy_strerror(code));
  QD_RETURN_IF_ERROR(StatusOf(curl));
  HubReply reply{std::move(receiver.body)};
  RE2::PartialMatch(HeaderOf(curl, "Link"), R"((\?[^>]*)>;\s*rel="next")", &reply.next_query);
  return reply;
}

}  // namespace

std::string EscapedForUrl(std::string_view text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, std::string(text).c_str(), 0), curl_free);
  return escaped.get();
}

absl::StatusOr<HubReply> GetFromHub(std::initializer_list<std::string_view> parts,
                                    std::string_view suffix, std::optional<Remote::Range> range) {
  if (IsOn("HF_HUB_OFFLINE")) return absl::UnavailableError("HF_HUB_OFFLINE is set");
  std::string url(absl::StripSuffix(Variable("HF_ENDPOINT", "https://huggingface.co"), "/"));
  for (const std::string_view part : parts) {
    for (const std::string_view name : absl::StrSplit(part, '/'))
      absl::StrAppend(&url, "/", EscapedForUrl(name));
  }
  url += suffix;
  for (int tries = 1;; ++tries) {
    absl::StatusOr<HubReply> reply = Get(url, range);
    if (!absl::IsUnavailable(reply.status()) || tries == kTries) return reply;
    std::this_thread::sleep_for(std::chrono::milliseconds(500 * tries));
  }
}

}  // namespace quantd
