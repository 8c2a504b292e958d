// What a job will write, decided from the source's headers before any work.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "client/checkpoint/loaders/verdict.h"
#include "client/checkpoint/steps/step.h"

namespace quantd {

struct Plan {
  std::vector<Step> steps;
  // A folder has an index, side files and as many shards as suit its size. Otherwise the output
  // is one file.
  bool is_folder = false;
  // Null for none.
  Config config;
  // Other JSON files to write, by name.
  std::map<std::string, Config> other_configs;
  // Empty to copy the source's, if it has one.
  std::string model_card;
  std::map<std::string, std::string> metadata = {{"format", "pt"}};
  // Whether a NaN or an infinity is an error, and whether the error of each cast is measured.
  bool weights = false;
  // Zero lets the output's size choose.
  int64_t max_file_bytes = 0;

  struct Share {
    int64_t tensors = 0, input_bytes = 0, output_bytes = 0;
  };
  // Of a quantize: what its target came to, for each role and scheme.
  std::map<std::pair<Role, std::string>, Share> roles;

  std::vector<std::string> warnings;
  // Empty unless little is quantized. It then says so, and gives a command that does more.
  std::string shortfall;
  // What was changed so that a loader takes it.
  std::vector<std::string> adaptations;
  // Empty unless the output is a model.
  std::vector<Verdict> verdicts;

  int64_t InputBytes() const;
  int64_t OutputBytes() const;
  // With the files' headers.
  int64_t FileBytes() const;
  // The --data-root values that let a private daemon read its inputs.
  std::vector<std::string> ReadOnlyRoots() const;
  // Those that the steps read.
  std::set<const Shard*> Shards() const;
  // Refuses two outputs of one name.
  absl::Status CheckNames() const;
  // The steps of each output file. One is over its size only to hold one step, or neighbours that
  // are fused.
  std::vector<std::span<const Step>> Files() const;
  // Of one of those, before it is laid out.
  Header HeaderOf(std::span<const Step> file) const;
};

}  // namespace quantd
