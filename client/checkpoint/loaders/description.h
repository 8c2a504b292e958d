// The lists of names in a config.
#pragma once

#include <span>

#include "client/checkpoint/loaders/view.h"

namespace quantd {

// Names each layer that does not have the scheme `usual`, in every way that a loader may. A loader
// takes every other linear layer to have that scheme, and leaves one that it then cannot find
// uninitialized.
Description DescriptionOf(const Architecture& architecture, std::span<const Layer> layers,
                          std::span<const View> views, const Scheme& usual);

// Whether a model with an encoder and a decoder has a quantized layer in the first.
bool QuantizesAnEncoder(const Model& model, std::span<const Layer> layers);
// Where the config has it restore the weights as it loads, transformers takes one format for all.
bool CanBeRestoredOnLoad(std::span<const Layer> layers);

}  // namespace quantd
