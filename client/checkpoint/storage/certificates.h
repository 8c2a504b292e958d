// Where this host keeps the certificates that it trusts.
#pragma once

#include <initializer_list>
#include <string>

namespace quantd {

// The first of `preferred` that is not empty, or else the system's file. The libcurl that is
// shipped would look for them where it was built.
std::string TrustedCertificates(std::initializer_list<std::string> preferred);

}  // namespace quantd
