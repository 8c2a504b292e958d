// What the user asks of a quantize.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/loaders/view.h"

namespace quantd {

class Statistics;

// What is asked for a layer.
struct Wish {
  // Absent to leave it as the source has it.
  std::optional<Scheme> scheme;
  // Some FP8: the source's if it has one, and otherwise that which suits the dialect.
  bool any_fp8 = false;

  bool operator==(const Wish& other) const {
    return scheme == other.scheme && any_fp8 == other.any_fp8 &&
           (!scheme || scheme->format == other.scheme->format);
  }
  // As a flag gives it.
  std::string Text() const;
};

struct Setting {
  // A role, or a pattern as for --skip.
  std::string selector;
  Wish wish;
};

// The flags that say what a checkpoint is to hold.
struct TargetFlags {
  std::string format, dialect = "compressed-tensors", recipe;
  // Each is SELECTOR=SCHEME.
  std::vector<std::string> settings;
  std::string kv_cache;
};

struct Target {
  TargetFlags flags;
  const Dialect* dialect = nullptr;
  Wish usual;
  // The recipe's, and then the user's. The last that matches a layer wins.
  std::vector<Setting> settings;
  size_t of_recipe = 0;

  // A bare name of a format that has a search takes that.
  static absl::StatusOr<Target> Parse(const TargetFlags& flags);
  static absl::StatusOr<Target> Parse(std::string_view format, std::string_view dialect);
  // Every one with one format, the likeliest to be wanted first.
  static std::vector<Target> All();

  bool kv_cache() const { return !flags.kv_cache.empty(); }
  // The format that it is most about.
  Format Leading() const;
  // As "--format nvfp4 --dialect modelopt".
  std::string AsFlags() const;
};

// Whom a checkpoint is for.
struct Audience {
  // The loaders that must take it. Empty for no promise.
  std::vector<Loader> loaders;
  // Of the engines' tensor parallelism.
  int64_t ranks = 1;

  // Whether it names some loader, and not transformers.
  bool engines_only() const { return !loaders.empty() && loaders.back() != Loader::kTransformers; }
  // As " --for vllm --tp 2".
  std::string AsFlags() const;
};

struct Request {
  Target target;
  Audience audience;
  // Each is a module, which covers what is under it, or "re:" and a regular expression that matches
  // from the start of a module's name.
  std::vector<std::string> skip;
  // Tensors that have been measured, and must be kept.
  std::set<std::string> too_lossy;
  // How a command that is suggested in its place starts.
  std::string command = "quantctl quantize SRC DST";
  // May be null.
  const Statistics* statistics = nullptr;
};

// As a shell takes it.
std::string Quoted(std::string_view argument);

}  // namespace quantd
