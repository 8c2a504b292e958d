#include "client/checkpoint/storage/certificates.h"

#include <filesystem>

#include "base/program.h"

namespace quantd {

std::string TrustedCertificates(std::initializer_list<std::string> preferred) {
  for (const std::string& path : preferred) {
    if (!path.empty()) return path;
  }
  if (std::string path = Variable("SSL_CERT_FILE"); !path.empty()) return path;
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (std::error_code ignored; std::filesystem::exists(path, ignored)) return path;
  }
  return "";
}

}  // namespace quantd
