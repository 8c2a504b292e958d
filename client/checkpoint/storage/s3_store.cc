#include "client/checkpoint/storage/s3_store.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "aws/core/auth/AWSCredentialsProvider.h"
#include "aws/core/utils/HashingUtils.h"
#include "aws/core/utils/stream/PreallocatedStreamBuf.h"
#include "aws/s3/model/AbortMultipartUploadRequest.h"
#include "aws/s3/model/CompleteMultipartUploadRequest.h"
#include "aws/s3/model/CreateMultipartUploadRequest.h"
#include "aws/s3/model/DeleteObjectRequest.h"
#include "aws/s3/model/GetObjectRequest.h"
#include "aws/s3/model/HeadObjectRequest.h"
#include "aws/s3/model/ListMultipartUploadsRequest.h"
#include "aws/s3/model/ListObjectsV2Request.h"
#include "aws/s3/model/ListPartsRequest.h"
#include "aws/s3/model/PutObjectRequest.h"
#include "aws/s3/model/UploadPartRequest.h"
#include "base/program.h"
#include "base/status_macros.h"
#include "client/checkpoint/storage/file_range.h"
#include "client/checkpoint/storage/s3_connection.h"

namespace quantd {
namespace {

namespace s3 = Aws::S3::Model;
using Clients = S3Connection::Clients;

// S3 takes up to 10,000 parts, each but the last of 5 MiB or more.
constexpr int64_t kPartBytes = 8 << 20, kMostParts = 10'000;
constexpr char kContentType[] = "application/octet-stream";

// Memory that the SDK reads or writes in place.
class Body : public Aws::IOStream {
 public:
  Body(const void* bytes, size_t size)
      : Aws::IOStream(&buffer_),
        buffer_(static_cast<unsigned char*>(const_cast<void*>(bytes)), size) {}

 private:
  Aws::Utils::Stream::PreallocatedStreamBuf buffer_;
};

// An earlier try may have read the body.
template <class Request>
Request WithBody(Request request, const std::shared_ptr<Aws::IOStream>& body) {
  body->clear();
  body->seekg(0);
  using Aws::Utils::HashingUtils;
  request.SetContentMD5(HashingUtils::Base64Encode(HashingUtils::CalculateMD5(*body)));
  request.SetBody(body);
  return request;
}

template <class Outcome>
int CodeOf(const Outcome& outcome) {
  return outcome.IsSuccess() ? 200 : static_cast<int>(outcome.GetError().GetResponseCode());
}

// The SDK's transfer manager completes an upload as soon as it is sent. A job must send every file
// first, and complete them later, perhaps from another host.
class S3Store final : public Store {
 public:
  explicit S3Store(std::string bucket) : bucket_(std::move(bucket)) {}

  std::string AddressOf(std::string_view key) const override {
    return absl::StrCat("s3://", bucket_, "/", key);
  }

  absl::StatusOr<Listing> List(const std::string& start) const override {
    auto request = s3::ListObjectsV2Request().WithBucket(bucket_).WithPrefix(start);
    Listing objects;
    while (true) {
      const auto outcome = Call([&](const Clients& c) { return c.usual->ListObjectsV2(request); });
      QD_RETURN_IF_ERROR(Checked(outcome, start));
      for (const s3::Object& object : outcome.GetResult().GetContents()) {
        // A console makes these to show folders.
        if (!object.GetKey().ends_with('/'))
          objects[object.GetKey()] = {object.GetSize(), object.GetETag()};
      }
      if (!outcome.GetResult().GetIsTruncated()) return objects;
      request.SetContinuationToken(outcome.GetResult().GetNextContinuationToken());
    }
  }

  absl::StatusOr<ObjectInfo> Head(const std::string& key) const override {
    const auto outcome = Call(
        [&](const Clients& c) { return c.usual->HeadObject(For<s3::HeadObjectRequest>(key)); });
    QD_RETURN_IF_ERROR(Checked(outcome, key));
    const s3::HeadObjectResult& result = outcome.GetResult();
    return ObjectInfo{result.GetContentLength(), result.GetETag(), result.GetMetadata()};
  }

  absl::Status Read(const std::string& key, const std::string& etag, int64_t offset, int64_t bytes,
                    void* to) const override {
    auto request = For<s3::GetObjectRequest>(key);
    request.SetRange(absl::StrCat("bytes=", offset, "-", offset + bytes - 1));
    request.SetIfMatch(etag);
    // A refusal's text goes to the same stream, so only a long read is given the caller's memory.
    const bool in_place = bytes >= 1 << 16;
    if (in_place)
      request.SetResponseStreamFactory([=] { return Aws::New<Body>("quantd", to, bytes); });
    const auto outcome = Call([&](const Clients& c) { return c.usual->GetObject(request); });
    const absl::Status status = Checked(outcome, key);
    if (absl::IsNotFound(status) || (status.ok() && outcome.GetResult().GetETag() != etag))
      return absl::AbortedError(AddressOf(key) + " changed while it was read");
    QD_RETURN_IF_ERROR(status);
    if (outcome.GetResult().GetContentLength() != bytes ||
        (!in_place && !outcome.GetResult().GetBody().read(static_cast<char*>(to), bytes)))
      return absl::UnavailableError(AddressOf(key) +
                                    ": the store did not give the range that was asked for");
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Get(const std::string& key) const override {
    const auto outcome =
        Call([&](const Clients& c) { return c.usual->GetObject(For<s3::GetObjectRequest>(key)); });
    QD_RETURN_IF_ERROR(Checked(outcome, key));
    return std::string(std::istreambuf_iterator(outcome.GetResult().GetBody()), {});
  }

  absl::StatusOr<bool> Put(const std::string& key, std::string_view content, Condition condition,
                           const Tags& tags) const override {
    auto request = For<s3::PutObjectRequest>(key).WithMetadata(tags);
    request.SetContentType(kContentType);
    if (condition == kIfAbsent) request.SetIfNoneMatch("*");
    const auto body = std::make_shared<Body>(content.data(), content.size());
    const auto outcome =
        Call([&](const Clients& c) { return c.usual->PutObject(WithBody(request, body)); });
    if (CodeOf(outcome) == 412) return false;
    QD_RETURN_IF_ERROR(Checked(outcome, key));
    return true;
  }

  absl::Status Delete(const std::string& key, const std::string& etag) const override {
    auto request = For<s3::DeleteObjectRequest>(key);
    if (!etag.empty()) request.SetIfMatch(etag);
    const auto outcome = Call([&](const Clients& c) { return c.usual->DeleteObject(request); });
    // Conditional deletes are recent, and some stores say that they lack them.
    if (!etag.empty() && (CodeOf(outcome) == 501 || CodeOf(outcome) == 400)) return Delete(key, "");
    return CodeOf(outcome) == 404 || CodeOf(outcome) == 412 ? absl::OkStatus()
                                                            : Checked(outcome, key);
  }

  absl::StatusOr<Upload> Stage(const std::string& key, const File& file, const Tags& tags,
                               const std::function<absl::Status()>& go_on) const override {
    QD_ASSIGN_OR_RETURN(const int64_t size, file.Size());
    const int64_t part_bytes = std::max(kPartBytes, size / kMostParts + 1);
    const auto started = Call([&](const Clients& c) {
      return c.usual->CreateMultipartUpload(For<s3::CreateMultipartUploadRequest>(key)
                                                .WithContentType(kContentType)
                                                .WithMetadata(tags));
    });
    QD_RETURN_IF_ERROR(Checked(started, key));
    // An empty file has one part too.
    Upload upload{started.GetResult().GetUploadId(),
                  std::vector<std::string>(std::max<int64_t>(size - 1, 0) / part_bytes + 1)};
    absl::Cleanup abort = [&] { Abort(key, upload.id).IgnoreError(); };
    QD_RETURN_IF_ERROR(
        pool().ForUntilError(std::ssize(upload.parts), [&](int64_t i) -> absl::Status {
          QD_RETURN_IF_ERROR(go_on());
          const int64_t bytes = std::min(part_bytes, size - i * part_bytes);
          const auto part = std::make_shared<FileRange>(file, i * part_bytes, bytes);
          auto request =
              For<s3::UploadPartRequest>(key).WithUploadId(upload.id).WithPartNumber(i + 1);
          request.SetContinueRequestHandler([&](const auto* /*request*/) { return go_on().ok(); });
          const auto outcome =
              Call([&](const Clients& c) { return c.usual->UploadPart(WithBody(request, part)); });
          QD_RETURN_IF_ERROR(part->status());
          QD_RETURN_IF_ERROR(go_on());
          if (CodeOf(outcome) == 404)
            return absl::AbortedError(AddressOf(key) + ": another process aborted its upload");
          QD_RETURN_IF_ERROR(Checked(outcome, key));
          upload.parts[i] = outcome.GetResult().GetETag();
          return absl::OkStatus();
        }));
    std::move(abort).Cancel();
    return upload;
  }

  absl::StatusOr<bool> IsStaged(const std::string& key, const Upload& upload) const override {
    const auto outcome = Call([&](const Clients& c) {
      return c.usual->ListParts(For<s3::ListPartsRequest>(key).WithUploadId(upload.id));
    });
    if (CodeOf(outcome) == 404) return false;
    if (CodeOf(outcome) == 403)
      return Appending(Checked(outcome, key), ", and that they allow s3:ListMultipartUploadParts");
    QD_RETURN_IF_ERROR(Checked(outcome, key));
    // Some stores answer for an upload that is gone with no parts.
    return outcome.GetResult().GetIsTruncated() ||
           outcome.GetResult().GetParts().size() >= upload.parts.size();
  }

  absl::StatusOr<bool> Complete(const std::string& key, const Upload& upload,
                                Condition condition) const override {
    s3::CompletedMultipartUpload parts;
    for (int number = 1; const std::string& etag : upload.parts)
      parts.AddParts(s3::CompletedPart().WithPartNumber(number++).WithETag(etag));
    auto request = For<s3::CompleteMultipartUploadRequest>(key).WithUploadId(upload.id);
    request.SetMultipartUpload(parts);
    if (condition == kIfAbsent) request.SetIfNoneMatch("*");
    const auto outcome =
        Call([&](const Clients& c) { return c.patient->CompleteMultipartUpload(request); });
    if (CodeOf(outcome) == 404 || CodeOf(outcome) == 412) return false;
    QD_RETURN_IF_ERROR(Checked(outcome, key));
    return true;
  }

  absl::Status Abort(const std::string& key, const std::string& id) const override {
    const auto outcome = Call([&](const Clients& c) {
      return c.usual->AbortMultipartUpload(
          For<s3::AbortMultipartUploadRequest>(key).WithUploadId(id));
    });
    return CodeOf(outcome) == 404 ? absl::OkStatus() : Checked(outcome, key);
  }

  absl::StatusOr<std::vector<std::pair<std::string, std::string>>> ListUploads(
      const std::string& start) const override {
    auto request = s3::ListMultipartUploadsRequest().WithBucket(bucket_).WithPrefix(start);
    std::vector<std::pair<std::string, std::string>> uploads;
    while (true) {
      const auto outcome =
          Call([&](const Clients& c) { return c.usual->ListMultipartUploads(request); });
      QD_RETURN_IF_ERROR(Checked(outcome, start));
      const s3::ListMultipartUploadsResult& result = outcome.GetResult();
      for (const s3::MultipartUpload& upload : result.GetUploads())
        uploads.emplace_back(upload.GetKey(), upload.GetUploadId());
      if (!result.GetIsTruncated() || result.GetUploads().empty()) return uploads;
      request.WithKeyMarker(result.GetNextKeyMarker())
          .SetUploadIdMarker(result.GetNextUploadIdMarker());
    }
  }

 private:
  template <class Request>
  Request For(const std::string& key) const {
    return Request().WithBucket(bucket_).WithKey(key);
  }

  template <class Send>
  std::invoke_result_t<Send, const Clients&> Call(const Send& send) const {
    return connection_.Call(send);
  }

  template <class Outcome>
  absl::Status Checked(const Outcome& outcome, const std::string& key) const {
    return outcome.IsSuccess() ? absl::OkStatus() : StatusOf(outcome.GetError(), AddressOf(key));
  }

  const std::string bucket_;
  const S3Connection connection_;
};

}  // namespace

std::shared_ptr<const Store> OpenS3Store(const std::string& bucket) {
  return std::make_shared<S3Store>(bucket);
}

std::vector<std::string> AwsSettingsFiles() {
  return {Aws::Auth::GetConfigProfileFilename(),
          Aws::Auth::ProfileConfigFileAWSCredentialsProvider::GetCredentialsProfileFilename(),
          Variable("AWS_WEB_IDENTITY_TOKEN_FILE"), Variable("AWS_CA_BUNDLE")};
}

}  // namespace quantd
