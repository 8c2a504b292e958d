// Notices that a job quantizes little of a model, and finds a command that quantizes more.
#pragma once

#include <string>

#include "client/checkpoint/choose/choices.h"

namespace quantd {

// Empty unless half or more of what the user asked for stays unquantized.
std::string DescribeShortfall(const Model& model, const Architecture& architecture,
                              const Target& target, const Choices& choices);

}  // namespace quantd
