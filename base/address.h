// Addresses as flags take them: HOST:PORT, or unix:PATH.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace quantd {

inline bool IsUnixAddress(std::string_view address) { return address.starts_with("unix:"); }
bool HasPort(std::string_view address);
// An IPv6 host keeps its brackets.
std::string HostOf(std::string_view address);
bool IsLoopback(std::string_view address);

// One address for each host that a name stands for. A name with one host or none comes back as it
// is. IPv6 addresses count only if there are no others, since a host often has both kinds.
std::vector<std::string> ResolveAll(const std::string& address);

}  // namespace quantd
