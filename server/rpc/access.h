// Who may use the daemon over TCP. A Unix socket is guarded by its mode alone.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_context.h"

namespace quantd {

struct AccessOptions {
  // PEM files. Like the token file, they are read again when they change.
  std::string tls_cert, tls_key, tls_client_ca;
  std::string token_file;
  // Allows files over TCP, and addresses other than loopback, without the above.
  bool insecure = false;

  bool any() const { return !(tls_cert + tls_key + tls_client_ca + token_file).empty(); }
  // Every local user reaches a loopback port, so callers over TCP may name files only if they are
  // known, or the operator has said that they need not be.
  bool files_over_tcp() const { return insecure || !(tls_client_ca + token_file).empty(); }
  // Whether a TCP address may be served so.
  absl::Status Allows(const std::string& address) const;
  absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Credentials() const;
};

bool OverUnixSocket(const grpc::ServerContextBase& context);
// `what` is "files", or whatever else the caller asks for that can reach them.
absl::Status CheckMayNameFiles(const grpc::ServerContextBase& context, bool files_over_tcp,
                               std::string_view what);

}  // namespace quantd
