// The generations of GPU, by which an engine chooses its kernels.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd {

// In the order of their compute capabilities: 8.0, 8.9, 9.0, 10.x and 12.x. Nothing is known of
// the engines on the last.
enum class Generation : uint8_t { kAmpere, kAda, kHopper, kBlackwell, kRtxBlackwell, kAmd };
inline constexpr std::array kGenerations = {Generation::kAmpere, Generation::kAda,
                                            Generation::kHopper, Generation::kBlackwell,
                                            Generation::kRtxBlackwell};
// The one that a verdict speaks of first, if none is named.
inline constexpr Generation kUsualGeneration = Generation::kHopper;

inline bool IsBlackwell(Generation gpu) {
  return gpu == Generation::kBlackwell || gpu == Generation::kRtxBlackwell;
}

std::string_view NameOf(Generation gpu);
// As "Ampere, Ada and Hopper".
std::string NamesOf(std::span<const Generation> gpus);
// A card of it, as --gpu takes that.
std::string_view CardOf(Generation gpu);
std::string CardList();

// As --gpu takes them, each a name or a list with commas. The result has each once, in order.
absl::StatusOr<std::vector<Generation>> ParseGpus(std::span<const std::string> names);

}  // namespace quantd
