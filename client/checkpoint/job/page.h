// A quantize's report as a web page.
#pragma once

#include <string>

#include "base/json.h"

namespace quantd {

// `report` is what --json prints.
std::string PageOf(const Json& report);

}  // namespace quantd
