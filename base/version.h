#pragma once

namespace quantd {

inline constexpr char kVersion[] = "0.1.0";

}  // namespace quantd
