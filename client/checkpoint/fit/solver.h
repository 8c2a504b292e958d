// Takes one option from each of some lists, for the least error in any number of bytes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace quantd {

struct Cost {
  int64_t bytes = 0;
  double error = 0;
};

// The choices that no other beats in both bytes and error. It does not depend on a size, so more
// bytes never get more error from it.
class Frontier {
 public:
  // Of choices whose bytes are closer than this share of the whole range, it keeps the best.
  static constexpr int64_t kSteps = 16384;

  // No list may be empty, or have over 65,536 options.
  explicit Frontier(std::span<const std::vector<Cost>> lists);

  // With ever more bytes and less error. No choice has fewer bytes than the first.
  std::span<const Cost> points() const { return points_; }
  // For each list, the index of the option that this point takes.
  std::vector<size_t> ChoiceAt(size_t point) const;

 private:
  // A point is one of those of the lists before, and an option.
  struct Link {
    uint16_t before, option;
  };

  void Add(std::span<const Cost> options);

  std::vector<size_t> order_;
  // For each list in that order, and each point that there was once it had been added.
  std::vector<std::vector<Link>> links_;
  std::vector<Cost> points_ = {{}};
};

}  // namespace quantd
