// Each target takes any bytes, and aborts if the code under test breaks one of its promises.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace quantd::fuzz {

struct Target {
  std::string name;
  // Returns whether the input was accepted.
  bool (*run)(std::string_view input);
  // Inputs that are accepted, to mutate.
  std::vector<std::string> seeds;
};

std::vector<Target> FileTargets();
Target RequestTarget();

inline std::vector<Target> AllTargets() {
  std::vector<Target> targets = FileTargets();
  targets.push_back(RequestTarget());
  return targets;
}

}  // namespace quantd::fuzz
