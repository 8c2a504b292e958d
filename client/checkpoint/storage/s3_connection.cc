#include "client/checkpoint/storage/s3_connection.h"

#include <optional>
#include <thread>

#include "absl/strings/numbers.h"
#include "aws/core/Aws.h"
#include "aws/core/auth/AWSCredentialsProvider.h"
#include "aws/core/client/DefaultRetryStrategy.h"
#include "aws/core/config/ConfigAndCredentialsCacheManager.h"
#include "aws/core/config/EndpointResolver.h"
#include "aws/s3/S3ErrorMarshaller.h"
#include "base/program.h"
#include "base/status_macros.h"
#include "client/checkpoint/storage/certificates.h"

namespace quantd {
namespace {

// With pauses that double: 13 s in all.
constexpr int kRetries = 8, kFirstPauseMs = 50;
constexpr int kMostConnections = 64;
// How long a request may go with next to no bytes.
constexpr int kUsualSilenceMs = 30'000, kLongestSilenceMs = 15 * 60'000;

std::string Setting(const char* key) {
  return Aws::Config::GetCachedConfigValue(Aws::Auth::GetConfigProfileName(), key);
}

std::string VariableOrSetting(const char* variable, const char* key) {
  const std::string value = Variable(variable);
  return value.empty() ? Setting(key) : value;
}

std::optional<int> UsersTries() {
  int tries = 0;
  if (!absl::SimpleAtoi(VariableOrSetting("AWS_MAX_ATTEMPTS", "max_attempts"), &tries)) return {};
  return tries;
}

// An empty `region` is that of the settings.
S3Connection::Clients NewClients(const std::string& region) {
  // The SDK cannot be shut down while the process's other threads are, so it never is.
  [[maybe_unused]] static const bool started = [] {
    Aws::SDKOptions options;
    options.httpOptions.installSigPipeHandler = true;
    Aws::InitAPI(options);
    return true;
  }();
  const std::string profile = Aws::Auth::GetConfigProfileName();
  Aws::S3::S3ClientConfiguration configuration;
  if (!region.empty()) configuration.region = region;
  configuration.maxConnections = kMostConnections;
  configuration.connectTimeoutMs = 5'000;
  configuration.caFile = TrustedCertificates({Variable("AWS_CA_BUNDLE"), Setting("ca_bundle")});
  configuration.allowSystemProxy = true;
  configuration.endpointOverride = Aws::Config::EndpointResolver::EndpointSource("s3", profile);
  // Other stores seldom have a host name for each bucket.
  const std::string style = Setting("addressing_style");
  configuration.useVirtualAddressing =
      style == "virtual" || (style != "path" && configuration.endpointOverride.empty());
  // The SDK's own checksums come in a trailer, which many stores refuse. Bodies get a Content-MD5.
  configuration.checksumConfig.requestChecksumCalculation =
      Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  // A part of an object cannot be checked against the whole's checksum.
  configuration.checksumConfig.responseChecksumValidation =
      Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  // In its other modes, the SDK takes no notice of the user's number of tries.
  const std::string mode = VariableOrSetting("AWS_RETRY_MODE", "retry_mode");
  if (mode != "standard" && mode != "adaptive") {
    configuration.retryStrategy =
        UsersTries() ? Aws::Client::InitRetryStrategy("standard")
                     : std::make_shared<Aws::Client::DefaultRetryStrategy>(kRetries, kFirstPauseMs);
  }
  const auto client = [&](int silence_ms) {
    configuration.requestTimeoutMs = silence_ms;
    return std::make_shared<Aws::S3::S3Client>(configuration);
  };
  return {configuration.region, client(kUsualSilenceMs), client(kLongestSilenceMs)};
}

int CodeOf(const Aws::S3::S3Error& error) { return static_cast<int>(error.GetResponseCode()); }

// Of the failures that the SDK does not try again. It goes by an error's name, where there is one,
// and other stores have names of their own. A 409 is for conditional writes that meet.
bool MayPass(const Aws::S3::S3Error& error) {
  if (error.ShouldRetry()) return false;
  if (Aws::Http::IsRetryableHttpResponseCode(error.GetResponseCode())) return true;
  const std::string& name = error.GetExceptionName();
  return CodeOf(error) == 409 || name == "BadDigest" || name == "IncompleteBody" ||
         name == "XAmzContentSHA256Mismatch";
}

}  // namespace

S3Connection::S3Connection() : clients_(NewClients("")) {}

S3Connection::Clients S3Connection::clients() const {
  const MutexLock lock(mutex_);
  return clients_;
}

bool S3Connection::PrepareRetry(const Aws::S3::S3Error& error, const std::string& region,
                                int tries) const {
  if (tries == kRetries) return false;
  if (MayPass(error)) {
    if (tries + 1 >= UsersTries().value_or(kRetries + 1)) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(kFirstPauseMs << tries));
    return true;
  }
  if (CodeOf(error) != 301 && CodeOf(error) != 307 && CodeOf(error) != 400) return false;
  const std::string named = Aws::Client::S3ErrorMarshaller().ExtractRegion(error);
  if (named.empty() || named == region) return false;
  const MutexLock lock(mutex_);
  if (clients_.region != named) clients_ = NewClients(named);
  return true;
}

absl::Status StatusOf(const Aws::S3::S3Error& error, const std::string& address) {
  const int code = CodeOf(error);
  const std::string& name = error.GetExceptionName();
  if (code == 412) return absl::AbortedError(address + " changed while it was read");
  const std::string text =
      absl::StrCat(address, ": ", name, name.empty() ? "" : ": ", error.GetMessage());
  if (code == 404) return name == "NoSuchBucket" ? Invalid(text) : absl::NotFoundError(text);
  // The answer to a HEAD has no body, and so does not say that a token has expired.
  if (code == 401 || code == 403 ||
      (code == 400 && (name.empty() || name.find("Token") != name.npos)))
    return Invalid(text, " (HTTP ", code,
                   "); check the credentials, as in AWS_ACCESS_KEY_ID or AWS_PROFILE");
  if (code == 301) return Invalid(text, "; check AWS_REGION");
  const bool lasting = (code == 400 || code == 405 || code == 411 || code == 501) &&
                       !MayPass(error) && !error.ShouldRetry();
  const std::string whole = code > 0 ? absl::StrCat(text, " (HTTP ", code, ")") : text;
  return lasting ? Invalid(whole) : absl::UnavailableError(whole);
}

}  // namespace quantd
