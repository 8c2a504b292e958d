// Specs from text, for tests.
#pragma once

#include <string>

#include "base/testing.h"
#include "google/protobuf/text_format.h"

namespace quantd {

// From a proto's text format.
template <class Spec>
Spec SpecFrom(const std::string& text) {
  Spec spec;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &spec)) << text;
  return spec;
}

}  // namespace quantd
