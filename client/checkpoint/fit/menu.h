// What each layer would cost in each scheme, and which layers must be chosen for together.
#pragma once

#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "client/checkpoint/fit/drafts.h"
#include "client/checkpoint/fit/error_table.h"
#include "client/checkpoint/fit/solver.h"

namespace quantd {

// A layer, and an index into Candidates().
using Pick = std::pair<size_t, size_t>;
using Bans = std::set<Pick>;

// A kind of checkpoint. A loader that fails on one may take a plainer one.
struct Palette {
  // A candidate. Absent for any.
  std::optional<size_t> only;
  // Whether a layer may stay unquantized though it has a scheme to take.
  bool keeps = false;
  // Whether the embedding and the head may be quantized.
  bool ends = false;
  bool only_integers = false;
};

class Menu {
 public:
  // A way to choose for some layers. Its cost is that beyond `base`.
  struct Option {
    Cost cost;
    // Its other layers stay unquantized.
    std::vector<Pick> picks;
  };

  // With an empty table, errors are guessed from the bits alone. `drafts` must outlive it.
  static absl::StatusOr<Menu> Of(const Drafts& drafts, const ErrorTable& table);

  // With nothing chosen. Bytes are those of the files, less a little of their headers.
  const Cost& base() const { return base_; }
  // Of the draft that has this candidate wherever it can.
  const Draft& throughout(size_t candidate) const { return throughout_[candidate]; }
  // Zero where the table cannot tell.
  double ErrorOf(size_t layer, const Scheme& scheme) const;

  // One option is to be taken from each list. With `experts_alike`, all the routed experts get one
  // scheme.
  std::vector<std::vector<Option>> Lists(const Palette& palette, const Bans& bans,
                                         bool experts_alike) const;

 private:
  explicit Menu(const Drafts& drafts) : drafts_(drafts) {}

  void Forecast(const ErrorTable& table);
  std::vector<Option> OptionsOf(std::span<const size_t> layers, const Palette& palette,
                                const Bans& bans) const;
  std::vector<Option> Untying(const std::vector<Option>& one,
                              const std::vector<Option>& other) const;

  const Drafts& drafts_;
  Cost base_;
  std::vector<Draft> throughout_;
  // For each layer and candidate, over those that it has unquantized. Absent if it cannot have it.
  std::vector<std::vector<std::optional<int64_t>>> more_bytes_;
  // For each layer, by a format's name.
  std::vector<std::map<std::string_view, double>> errors_;
  // Of a head that is written only once an end is quantized.
  int64_t untying_bytes_ = 0;
};

// No more than the step's tensors take in a file, with their part of its header.
int64_t LeastBytesOf(const Step& step);

}  // namespace quantd
