#include "client/credentials.h"

#include "base/address.h"
#include "base/secrets.h"
#include "base/status_macros.h"

namespace quantd {

bool Credentials::UsesTls(const std::string& address) const {
  return !IsUnixAddress(address) && (!(tls_ca + tls_cert + tls_key + tls_server_name).empty() ||
                                     (!token_file.empty() && !IsLoopback(address)));
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials::ForChannel(
    const std::string& address) const {
  if (!UsesTls(address)) return grpc::InsecureChannelCredentials();
  if (tls_cert.empty() != tls_key.empty()) return Invalid("--tls-cert and --tls-key go together");
  grpc::SslCredentialsOptions options;
  QD_ASSIGN_OR_RETURN(options.pem_root_certs, ReadPem(tls_ca));
  QD_ASSIGN_OR_RETURN(options.pem_cert_chain, ReadPem(tls_cert));
  QD_ASSIGN_OR_RETURN(options.pem_private_key, ReadPem(tls_key));
  return grpc::SslCredentials(options);
}

}  // namespace quantd
