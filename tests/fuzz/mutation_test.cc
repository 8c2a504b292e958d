// The fuzz targets under seeded mutations, which need no special compiler.
#include <random>

#include "gtest/gtest.h"
#include "tests/fuzz/targets.h"

namespace quantd::fuzz {
namespace {

std::string Mutated(std::string text, std::mt19937& random) {
  static const std::vector<std::string> words = {
      "0",   "-1",      "9223372036854775807", "4294967296", "1e999", "null", "[]", "{}", "\"",
      "../", "\\u0000", "\xFF\xFF\xFF\xFF\x7F"};
  for (uint32_t edits = 1 + random() % 3; edits > 0 && !text.empty(); --edits) {
    const size_t place = random() % text.size();
    const uint32_t kind = random() % 4;
    if (kind == 0) text.erase(place, 1 + random() % 8);
    if (kind == 1) text.replace(place, random() % 3, words[random() % words.size()]);
    if (kind == 2) text[place] = static_cast<char>(text[place] ^ (1 << random() % 8));
    if (kind == 3) text.insert(place, text.substr(random() % text.size(), random() % 16));
  }
  return text;
}

class MutationTest : public testing::TestWithParam<Target> {};

TEST_P(MutationTest, HoldsItsPromises) {
  const Target& target = GetParam();
  std::mt19937 random(target.name.size());
  int accepted = 0, refused = 0;
  for (const std::string& seed : target.seeds) {
    ASSERT_TRUE(target.run(seed)) << seed;
    for (int i = 0; i < 2000; ++i) ++(target.run(Mutated(seed, random)) ? accepted : refused);
  }
  EXPECT_GT(accepted, 0);
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(, MutationTest, testing::ValuesIn(AllTargets()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace quantd::fuzz
