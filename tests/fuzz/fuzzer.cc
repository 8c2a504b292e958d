// libFuzzer's entry points. $FUZZ_TARGET names the target, whose seeds go into $FUZZ_CORPUS.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "tests/fuzz/targets.h"

namespace {

const quantd::fuzz::Target& Chosen() {
  static const quantd::fuzz::Target chosen = [] {
    const std::vector<quantd::fuzz::Target> targets = quantd::fuzz::AllTargets();
    const auto found = std::ranges::find(
        targets, absl::NullSafeStringView(std::getenv("FUZZ_TARGET")), &quantd::fuzz::Target::name);
    CHECK(found != targets.end()) << "no such target";
    return *found;
  }();
  return chosen;
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  for (int i = 0; const std::string& seed : Chosen().seeds)
    std::ofstream(absl::StrCat(absl::NullSafeStringView(std::getenv("FUZZ_CORPUS")), "/seed-", i++))
        << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  Chosen().run({reinterpret_cast<const char*>(bytes), size});
  return 0;
}
