// The AWS SDK's clients for one bucket, set up as the user's AWS settings say.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "aws/s3/S3Client.h"
#include "base/mutex.h"

namespace quantd {

// Thread-safe.
class S3Connection {
 public:
  struct Clients {
    std::string region;
    // The second waits for a store that takes minutes to answer, as one may to join parts.
    std::shared_ptr<Aws::S3::S3Client> usual, patient;
  };

  S3Connection();

  // Calls `send` with the clients, and again where the SDK's own retries do not go: in the region
  // that the store says the bucket is in, and after a conflict or a spoiled body.
  template <class Send>
  auto Call(const Send& send) const {
    for (int tries = 0;; ++tries) {
      const Clients clients = this->clients();
      auto outcome = send(clients);
      if (outcome.IsSuccess() || !PrepareRetry(outcome.GetError(), clients.region, tries))
        return outcome;
    }
  }

 private:
  Clients clients() const;
  bool PrepareRetry(const Aws::S3::S3Error& error, const std::string& region, int tries) const;

  mutable Mutex mutex_;
  mutable Clients clients_ ABSL_GUARDED_BY(mutex_);
};

// See ObjectReader for the codes. What no retry can mend is kInvalidArgument.
absl::Status StatusOf(const Aws::S3::S3Error& error, const std::string& address);

}  // namespace quantd
