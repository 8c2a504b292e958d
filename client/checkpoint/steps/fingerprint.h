// Hashes that are equal only where the bytes that are written are.
#pragma once

#include <string>
#include <vector>

#include "client/checkpoint/steps/plan.h"

namespace quantd {

struct Fingerprints {
  explicit Fingerprints(const Plan& plan);

  // Of each of Plan::Files. It covers the steps, the source's files that they and their fused
  // partners read, and the release, so that no job mixes the files of two.
  std::vector<std::string> files;
  // Of those and the configs.
  std::string whole;
};

}  // namespace quantd
