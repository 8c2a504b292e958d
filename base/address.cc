#include "base/address.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <array>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace quantd {

bool HasPort(std::string_view address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  return colon != std::string_view::npos && colon > 0 &&
         absl::SimpleAtoi(address.substr(colon + 1), &port) && port <= 65535;
}

std::string HostOf(std::string_view address) {
  return std::string(address.substr(0, address.rfind(':')));
}

bool IsLoopback(std::string_view address) {
  const std::string host = HostOf(address);
  in_addr parsed{};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &parsed) == 1 && ntohl(parsed.s_addr) >> 24 == 127);
}

std::vector<std::string> ResolveAll(const std::string& address) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (IsUnixAddress(address) || getaddrinfo(HostOf(address).c_str(), nullptr, &hints, &found) != 0)
    return {address};
  const std::string port = address.substr(HostOf(address).size());
  std::set<std::string> four, six;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> host{};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST) != 0)
      continue;
    if (entry->ai_family == AF_INET) four.insert(absl::StrCat(host.data(), port));
    if (entry->ai_family == AF_INET6) six.insert(absl::StrCat("[", host.data(), "]", port));
  }
  freeaddrinfo(found);
  const std::set<std::string>& hosts = four.empty() ? six : four;
  if (hosts.size() <= 1) return {address};
  return {hosts.begin(), hosts.end()};
}

}  // namespace quantd
