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

}  // namespace quantd
