// The files that an output is to hold.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

// The name of file number `index` of `count`, from zero.
std::string OutputName(size_t index, size_t count);

// Whether any job could have written a file of this name.
bool IsOwnFile(std::string_view name);

// Whether it is a model card with nothing but quantd's note, so that deleting it loses nothing.
// `read` gives its text.
bool IsBareCard(std::string_view name, int64_t bytes,
                absl::FunctionRef<absl::StatusOr<std::string>()> read);

struct Manifest {
  struct Entry {
    std::string name;
    // Equal only where the bytes are.
    std::string fingerprint;
    // The rest is for the files that hold no weights. This is the most that the mode may allow.
    mode_t mode = 0666;
    std::function<absl::StatusOr<File>()> open;
    // Whether it is a copy of the source's file of this name.
    bool copied = false;
  };

  // One for each of Plan::Files. An output that is one file has the destination's own name.
  std::vector<Entry> weights;
  // The index and then the config come last. No loader takes a folder that lacks those.
  std::vector<Entry> others;
  // Of the weights, if that is known.
  int64_t bytes = 0;
  // Runs with the same `job` share their finished files. Only those with the same `contents` have
  // the same side files too.
  std::string job, contents;

  // Names and sizes alone, which is all that Output::Check needs. `source` must outlive it.
  static Manifest Outline(const Plan& plan, const Model& source);
  // With the fingerprints, for which it samples the source.
  static absl::StatusOr<Manifest> Of(const Plan& plan, const Model& source);
  // Of one file that no other run will share.
  static Manifest OfLoneFile();

  // Whether the output has a file of this name or kind, which --overwrite may so delete.
  bool Replaces(const std::string& name) const;
};

}  // namespace quantd
