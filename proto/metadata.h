// The keys of the metadata that quantd.proto describes.
#pragma once

namespace quantd {

inline constexpr const char* kAuthorizationKey = "authorization";
inline constexpr const char* kRequestIdKey = "quantd-request-id";
inline constexpr const char* kClientKey = "quantd-client";
inline constexpr const char* kConnectionKey = "quantd-connection";

}  // namespace quantd
