#include "server/rpc/access.h"

#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "base/address.h"
#include "base/secrets.h"
#include "base/status_macros.h"
#include "grpcpp/security/auth_metadata_processor.h"
#include "grpcpp/security/tls_credentials_options.h"
#include "openssl/crypto.h"
#include "openssl/ssl.h"
#include "proto/metadata.h"

namespace quantd {
namespace {

using grpc::experimental::FileWatcherCertificateProvider;

constexpr int kReloadSeconds = 1;

// Its time does not tell how much of a guess was right.
bool SameSecret(std::string_view given, std::string_view secret) {
  return given.size() == secret.size() &&
         CRYPTO_memcmp(given.data(), secret.data(), secret.size()) == 0;
}

// Runs on a call's headers, so that a stranger's message is never read.
class TokenCheck final : public grpc::AuthMetadataProcessor {
 public:
  explicit TokenCheck(std::shared_ptr<TokenFile> file) : file_(std::move(file)) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const auto found = metadata.find(kAuthorizationKey);
    const std::string_view given =
        found == metadata.end() ? "" : std::string_view(found->second.data(), found->second.size());
    constexpr std::string_view kScheme = "Bearer ";
    bool known = false;
    if (absl::StartsWithIgnoreCase(given, kScheme)) {
      for (const std::string& token : file_->Tokens())
        known |= SameSecret(given.substr(kScheme.size()), token);
    }
    if (known) return grpc::Status::OK;
    const char* why =
        given.empty() ? "the daemon needs a token" : "the daemon does not know the token";
    LOG_EVERY_N_SEC(WARNING, 1) << "event=failed code=UNAUTHENTICATED count=" << COUNTER + 1
                                << " error=\"" << why << '"';
    return {grpc::StatusCode::UNAUTHENTICATED, why};
  }

 private:
  const std::shared_ptr<TokenFile> file_;
};

// gRPC would start with a key that does not belong, and then fail every handshake.
bool KeyMatches(const AccessOptions& access) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_server_method()),
                                                                  SSL_CTX_free);
  return context != nullptr &&
         SSL_CTX_use_certificate_chain_file(context.get(), access.tls_cert.c_str()) == 1 &&
         SSL_CTX_use_PrivateKey_file(context.get(), access.tls_key.c_str(), SSL_FILETYPE_PEM) ==
             1 &&
         SSL_CTX_check_private_key(context.get()) == 1;
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> TlsCredentials(
    const AccessOptions& access) {
  for (const std::string& path : {access.tls_cert, access.tls_key, access.tls_client_ca})
    QD_RETURN_IF_ERROR(ReadPem(path).status());
  const auto files = std::make_shared<FileWatcherCertificateProvider>(
      access.tls_key, access.tls_cert, access.tls_client_ca, kReloadSeconds);
  if (const absl::Status status = files->ValidateCredentials(); !status.ok())
    return Invalid("the TLS files cannot be used: ", status.message());
  if (!KeyMatches(access)) return Invalid(access.tls_key, " cannot be used with ", access.tls_cert);
  QD_ASSIGN_OR_RETURN(auto options, grpc::experimental::TlsServerCredentialsOptions::Create(files));
  if (!access.tls_client_ca.empty()) {
    options.set_root_certificate_provider(files);
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

}  // namespace

absl::Status AccessOptions::Allows(const std::string& address) const {
  const bool tls = !tls_cert.empty();
  if (tls == tls_key.empty() || (!tls && !tls_client_ca.empty()))
    return Invalid("TLS needs both --tls-cert and --tls-key");
  if (IsLoopback(address)) return absl::OkStatus();
  if (!tls && !token_file.empty())
    return Invalid("a token would cross the network in the clear; give --tls-cert and --tls-key");
  if (insecure || (tls && !(tls_client_ca + token_file).empty())) return absl::OkStatus();
  return Invalid(
      "anyone who reaches this address could use the daemon; give --tls-cert and --tls-key "
      "with --tls-client-ca or --token-file, or --insecure to allow that");
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> AccessOptions::Credentials() const {
  if (!any()) return grpc::InsecureServerCredentials();
  // These are plain text too, and unlike the insecure ones they can check a token.
  std::shared_ptr<grpc::ServerCredentials> credentials =
      grpc::experimental::LocalServerCredentials(LOCAL_TCP);
  if (!tls_cert.empty()) {
    QD_ASSIGN_OR_RETURN(credentials, TlsCredentials(*this));
  }
  if (!token_file.empty()) {
    QD_ASSIGN_OR_RETURN(const std::shared_ptr<TokenFile> file, TokenFile::Open(token_file));
    credentials->SetAuthMetadataProcessor(std::make_shared<TokenCheck>(file));
  }
  return credentials;
}

bool OverUnixSocket(const grpc::ServerContextBase& context) {
  return context.peer().starts_with("unix");
}

absl::Status CheckMayNameFiles(const grpc::ServerContextBase& context, bool files_over_tcp,
                               std::string_view what) {
  if (files_over_tcp || OverUnixSocket(context)) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      what, " need a Unix socket, or a daemon with --token-file, --tls-client-ca or --insecure"));
}

}  // namespace quantd
