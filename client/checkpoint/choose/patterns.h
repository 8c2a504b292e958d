// The user's patterns of modules, and which of them have matched.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "re2/re2.h"

namespace quantd {

class Patterns {
 public:
  static absl::StatusOr<Patterns> Parse(std::span<const std::string> patterns,
                                        std::string_view flag = "--skip");

  bool Covers(std::string_view module);
  // Counts a pattern that is this very name as used.
  void Excuse(std::string_view module);
  // A pattern that has matched nothing is a slip, which would leave layers in the wrong scheme.
  absl::Status CheckAllUsed() const;

 private:
  struct Pattern {
    std::string text;
    // As it is written, and as it may be meant.
    std::unique_ptr<RE2> regex, meant;
    bool used = false, meant_matches = false;
  };
  std::vector<Pattern> patterns_;
  std::string_view flag_;
};

}  // namespace quantd
