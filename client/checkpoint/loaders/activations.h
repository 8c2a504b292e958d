// What an engine's kernels really do with a quantized layer's inputs, which the config only asks
// for. tests/loaders runs each engine's choice of kernels to show that this holds.
#pragma once

#include <optional>

#include "client/checkpoint/loaders/gpus.h"
#include "client/checkpoint/loaders/view.h"

namespace quantd {

struct Activations {
  enum class Scale : uint8_t { kFound, kStored, kOne };

  // Absent if they stay unquantized.
  std::optional<Format> format;
  // That of the whole tensor, where the format has one.
  Scale scale = Scale::kFound;

  bool operator==(const Activations&) const = default;
  // A format's name, or "unquantized".
  std::string_view name() const { return format ? (*format)->name : "unquantized"; }
};

// An engine on a GPU.
struct Server {
  Loader engine;
  Generation gpu;
};

Activations DeclaredActivations(const Scheme& scheme);

// The rest take a layer that has a scheme, with the sizes that AsRun gives it.
Activations ActivationsOf(const Server& server, const Dialect& dialect, const Layer& layer);

// Whether DeepGEMM runs it, and so casts its weights again, under scales that are powers of two.
// That changes none that has such scales already.
bool RoundsWeightsAgain(const Server& server, const Layer& layer, DType dtype);

// A name for the layers of its scheme that get the same activations everywhere, as "experts".
std::string_view KindOf(const Layer& layer);

}  // namespace quantd
