#include "client/checkpoint/storage/s3_store.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "aws/core/Aws.h"
#include "aws/core/client/DefaultRetryStrategy.h"
#include "aws/core/utils/stream/PreallocatedStreamBuf.h"
#include "aws/s3/S3Client.h"
#include "aws/s3/model/AbortMultipartUploadRequest.h"
#include "aws/s3/model/CompleteMultipartUploadRequest.h"
#include "aws/s3/model/CreateMultipartUploadRequest.h"
#include "aws/s3/model/DeleteObjectRequest.h"
#include "aws/s3/model/GetObjectRequest.h"
#include "aws/s3/model/HeadObjectRequest.h"
#include "aws/s3/model/ListMultipartUploadsRequest.h"
#include "aws/s3/model/ListObjectsV2Request.h"
#include "aws/s3/model/PutObjectRequest.h"
#include "aws/s3/model/UploadPartRequest.h"
#include "base/status_macros.h"
#include "kernels/bits.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace s3 = Aws::S3::Model;

// S3 takes up to 10,000 parts, each but the last of 5 MiB or more.
constexpr int64_t kPartBytes = 8 << 20, kMostParts = 10'000;
constexpr int kRequestsAtOnce = 16;
// With pauses that double from 50 ms: 13 s in all.
constexpr int kRetries = 8;
constexpr char kJobKey[] = "quantd-job";

std::string Setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// The libcurl that is shipped would look for certificates where it was built.
std::string TrustedCertificates() {
  for (const char* name : {"AWS_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (!Setting(name).empty()) return Setting(name);
  }
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (std::error_code ignored; std::filesystem::exists(path, ignored)) return path;
  }
  return "";
}

std::shared_ptr<Aws::S3::S3Client> NewClient() {
  Aws::SDKOptions options;
  options.httpOptions.installSigPipeHandler = true;
  Aws::InitAPI(options);
  Aws::S3::S3ClientConfiguration configuration;
  configuration.maxConnections = 4 * kRequestsAtOnce;
  configuration.connectTimeoutMs = 5'000;
  configuration.requestTimeoutMs = 30'000;
  configuration.caFile = TrustedCertificates();
  configuration.allowSystemProxy = true;
  // Other stores seldom have a host name for each bucket.
  configuration.useVirtualAddressing =
      (Setting("AWS_ENDPOINT_URL") + Setting("AWS_ENDPOINT_URL_S3")).empty();
  // A part of an object cannot be checked against the whole's checksum.
  configuration.checksumConfig.responseChecksumValidation =
      Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  if (Setting("AWS_MAX_ATTEMPTS").empty() && Setting("AWS_RETRY_MODE").empty())
    configuration.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(kRetries, 50);
  return std::make_shared<Aws::S3::S3Client>(configuration);
}

template <class Outcome>
absl::Status StatusOf(const Outcome& outcome, const std::string& address) {
  if (outcome.IsSuccess()) return absl::OkStatus();
  const auto& error = outcome.GetError();
  const auto code = static_cast<int>(error.GetResponseCode());
  const std::string& name = error.GetExceptionName();
  if (code == 412) return absl::AbortedError(address + " changed while it was read");
  const std::string text =
      absl::StrCat(address, ": ", name, name.empty() ? "" : ": ", error.GetMessage());
  if (code == 404 && name != "NoSuchBucket") return absl::NotFoundError(text);
  if (code == 401 || code == 403)
    return Invalid(text, " (HTTP ", code,
                   "); check the credentials, as in AWS_ACCESS_KEY_ID or AWS_PROFILE");
  if (code == 301) return Invalid(text, "; check AWS_REGION");
  return code == 404 ? Invalid(text) : absl::UnavailableError(text);
}

// Memory that the SDK reads or writes in place.
class Body : public Aws::IOStream {
 public:
  Body(const void* bytes, size_t size)
      : Aws::IOStream(&buffer_),
        buffer_(static_cast<unsigned char*>(const_cast<void*>(bytes)), size) {}

 private:
  Aws::Utils::Stream::PreallocatedStreamBuf buffer_;
};

}  // namespace

absl::StatusOr<Store> Store::Open(std::string_view address) {
  Store self;
  if (!RE2::FullMatch(address, R"(s3://([\w.-]+)(?:/(.*?))?/*)", &self.bucket_, &self.prefix_))
    return Invalid(address, " is not an address of the form s3://BUCKET/PREFIX");
  if (!self.prefix_.empty()) self.prefix_ += '/';
  // The SDK cannot be shut down while the process's other threads are, so it never is.
  static const auto* const client = new std::shared_ptr(NewClient());
  self.client_ = *client;
  self.pool_ = std::make_shared<ThreadPool>(kRequestsAtOnce);
  return self;
}

std::string Store::AddressOf(std::string_view name) const {
  return absl::StrCat("s3://", bucket_, "/", prefix_, name);
}

std::pair<Store, std::string> Store::Split() const {
  const std::string_view key = absl::StripSuffix(prefix_, "/");
  Store parent = *this;
  parent.prefix_ = key.substr(0, key.rfind('/') + 1);
  return {parent, std::string(key.substr(parent.prefix_.size()))};
}

template <class Request>
Request Store::For(std::string_view name) const {
  Request request;
  request.SetBucket(bucket_);
  request.SetKey(absl::StrCat(prefix_, name));
  return request;
}

absl::StatusOr<std::map<std::string, Store::Object>> Store::List(std::string_view start) const {
  s3::ListObjectsV2Request request;
  request.SetBucket(bucket_);
  request.SetPrefix(absl::StrCat(prefix_, start));
  std::map<std::string, Object> objects;
  while (true) {
    const auto outcome = client_->ListObjectsV2(request);
    QD_RETURN_IF_ERROR(StatusOf(outcome, AddressOf()));
    for (const s3::Object& object : outcome.GetResult().GetContents()) {
      // A console makes these to show folders.
      if (!object.GetKey().ends_with('/'))
        objects[object.GetKey().substr(prefix_.size())] = {object.GetSize(), object.GetETag()};
    }
    if (!outcome.GetResult().GetIsTruncated()) return objects;
    request.SetContinuationToken(outcome.GetResult().GetNextContinuationToken());
  }
}

absl::StatusOr<Store::Object> Store::Head(std::string_view name) const {
  const auto outcome = client_->HeadObject(For<s3::HeadObjectRequest>(name));
  QD_RETURN_IF_ERROR(StatusOf(outcome, AddressOf(name)));
  const s3::HeadObjectResult& result = outcome.GetResult();
  const auto job = result.GetMetadata().find(kJobKey);
  return Object{result.GetContentLength(), result.GetETag(),
                job == result.GetMetadata().end() ? "" : job->second};
}

absl::StatusOr<std::string> Store::Get(std::string_view name) const {
  const auto outcome = client_->GetObject(For<s3::GetObjectRequest>(name));
  QD_RETURN_IF_ERROR(StatusOf(outcome, AddressOf(name)));
  return std::string(std::istreambuf_iterator(outcome.GetResult().GetBody()), {});
}

absl::Status Store::Read(std::string_view name, const std::string& etag, int64_t offset,
                         int64_t bytes, void* to) const {
  if (bytes == 0) return absl::OkStatus();
  auto request = For<s3::GetObjectRequest>(name);
  request.SetRange(absl::StrCat("bytes=", offset, "-", offset + bytes - 1));
  request.SetIfMatch(etag);
  // A refusal's text goes to the same stream, so only a long read is given the caller's memory.
  const bool in_place = bytes >= 1 << 16;
  if (in_place)
    request.SetResponseStreamFactory([=] { return Aws::New<Body>("quantd", to, bytes); });
  const auto outcome = client_->GetObject(request);
  const absl::Status status = StatusOf(outcome, AddressOf(name));
  if (absl::IsNotFound(status) || (status.ok() && outcome.GetResult().GetETag() != etag))
    return absl::AbortedError(AddressOf(name) + " changed while it was read");
  QD_RETURN_IF_ERROR(status);
  if (outcome.GetResult().GetContentLength() != bytes ||
      (!in_place && !outcome.GetResult().GetBody().read(static_cast<char*>(to), bytes)))
    return absl::UnavailableError(AddressOf(name) +
                                  ": the store did not give the range that was asked for");
  return absl::OkStatus();
}

absl::StatusOr<std::string> Store::PutWhole(std::string_view name, std::string_view content,
                                            const std::string& job, bool if_absent) const {
  auto request = For<s3::PutObjectRequest>(name);
  request.SetBody(std::make_shared<Body>(content.data(), content.size()));
  request.SetContentType("application/octet-stream");
  if (!job.empty()) request.AddMetadata(kJobKey, job);
  if (if_absent) request.SetIfNoneMatch("*");
  const auto outcome = client_->PutObject(request);
  // 409 is for two such requests at once.
  const int code =
      outcome.IsSuccess() ? 200 : static_cast<int>(outcome.GetError().GetResponseCode());
  if (if_absent && (code == 412 || code == 409)) return "";
  QD_RETURN_IF_ERROR(StatusOf(outcome, AddressOf(name)));
  return outcome.GetResult().GetETag();
}

absl::Status Store::Put(std::string_view name, std::string_view content,
                        const std::string& job) const {
  return PutWhole(name, content, job, false).status();
}

absl::Status Store::PutIfAbsent(std::string_view name, std::string_view content) const {
  return PutWhole(name, content, "", true).status();
}

absl::StatusOr<std::string> Store::Upload(std::string_view name, const File& file,
                                          const std::function<absl::Status()>& go_on) const {
  QD_ASSIGN_OR_RETURN(const struct stat status, file.Stat());
  const int64_t size = status.st_size, part_bytes = std::max(kPartBytes, CeilDiv(size, kMostParts));
  const auto read = [&](int64_t part) -> absl::StatusOr<std::string> {
    std::string bytes(std::min(part_bytes, size - part * part_bytes), '\0');
    QD_RETURN_IF_ERROR(file.Read(part * part_bytes, std::ssize(bytes), bytes.data()));
    return bytes;
  };
  if (size <= part_bytes) {
    QD_ASSIGN_OR_RETURN(const std::string bytes, read(0));
    return PutWhole(name, bytes, "", false);
  }
  const std::string address = AddressOf(name);
  auto start = For<s3::CreateMultipartUploadRequest>(name);
  start.SetContentType("application/octet-stream");
  // The SDK gives each part this checksum, unless it is set to give none.
  if (Setting("AWS_REQUEST_CHECKSUM_CALCULATION") != "when_required")
    start.SetChecksumAlgorithm(s3::ChecksumAlgorithm::CRC64NVME);
  const auto started = client_->CreateMultipartUpload(start);
  QD_RETURN_IF_ERROR(StatusOf(started, address));
  const std::string& id = started.GetResult().GetUploadId();
  absl::Cleanup abort = [&] {
    client_->AbortMultipartUpload(For<s3::AbortMultipartUploadRequest>(name).WithUploadId(id));
  };
  Aws::Vector<s3::CompletedPart> parts(CeilDiv(size, part_bytes));
  QD_RETURN_IF_ERROR(pool_->ForUntilError(std::ssize(parts), [&](int64_t i) -> absl::Status {
    QD_RETURN_IF_ERROR(go_on());
    QD_ASSIGN_OR_RETURN(const std::string bytes, read(i));
    auto request = For<s3::UploadPartRequest>(name);
    request.WithUploadId(id).WithPartNumber(i + 1).SetBody(
        std::make_shared<Body>(bytes.data(), bytes.size()));
    const auto outcome = client_->UploadPart(request);
    QD_RETURN_IF_ERROR(StatusOf(outcome, address));
    parts[i].WithPartNumber(i + 1).SetETag(outcome.GetResult().GetETag());
    if (const std::string& checksum = outcome.GetResult().GetChecksumCRC64NVME(); !checksum.empty())
      parts[i].SetChecksumCRC64NVME(checksum);
    return absl::OkStatus();
  }));
  auto end = For<s3::CompleteMultipartUploadRequest>(name);
  end.WithUploadId(id).SetMultipartUpload(s3::CompletedMultipartUpload().WithParts(parts));
  const auto ended = client_->CompleteMultipartUpload(end);
  QD_RETURN_IF_ERROR(StatusOf(ended, address));
  std::move(abort).Cancel();
  return ended.GetResult().GetETag();
}

absl::Status Store::Delete(std::string_view name) const {
  const absl::Status status =
      StatusOf(client_->DeleteObject(For<s3::DeleteObjectRequest>(name)), AddressOf(name));
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

void Store::AbortUploads(const std::function<bool(std::string_view name)>& chosen) const {
  const auto outcome = client_->ListMultipartUploads(
      s3::ListMultipartUploadsRequest().WithBucket(bucket_).WithPrefix(prefix_));
  if (!outcome.IsSuccess()) return;
  for (const s3::MultipartUpload& upload : outcome.GetResult().GetUploads()) {
    std::string_view name = upload.GetKey();
    if (absl::ConsumePrefix(&name, prefix_) && chosen(name))
      client_->AbortMultipartUpload(
          For<s3::AbortMultipartUploadRequest>(name).WithUploadId(upload.GetUploadId()));
  }
}

}  // namespace quantd
