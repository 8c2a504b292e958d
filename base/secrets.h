// Files of keys, certificates and tokens.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd {

// Empty for an empty path.
absl::StatusOr<std::string> ReadPem(const std::string& path);

// A file of bearer tokens, one on each line, which may be replaced at any time. Thread-safe.
class TokenFile {
 public:
  // No error quotes the file's content.
  static absl::StatusOr<std::shared_ptr<TokenFile>> Open(const std::filesystem::path& path);

  // As the file was within the last second. None while it cannot be read.
  std::vector<std::string> Tokens();

 private:
  std::filesystem::path path_;
  std::mutex mutex_;
  std::vector<std::string> tokens_;
  std::chrono::steady_clock::time_point read_at_;
};

}  // namespace quantd
