// Early returns for absl::Status and absl::StatusOr.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define QD_RETURN_IF_ERROR(...)                                                    \
  do {                                                                             \
    if (absl::Status qd_status = (__VA_ARGS__); !qd_status.ok()) return qd_status; \
  } while (false)

#define QD_ASSIGN_OR_RETURN(lhs, ...) \
  QD_ASSIGN_IMPL(QD_CONCAT(qd_or_, __COUNTER__), lhs, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `lhs` may be a declaration.
#define QD_ASSIGN_IMPL(temporary, lhs, ...)                  \
  auto temporary = (__VA_ARGS__);                            \
  if (!temporary.ok()) return std::move(temporary).status(); \
  lhs = *std::move(temporary)
// NOLINTEND(bugprone-macro-parentheses)
#define QD_CONCAT(a, b) QD_CONCAT_IMPL(a, b)
#define QD_CONCAT_IMPL(a, b) a##b

namespace quantd {

// The caller's mistake, which a retry cannot mend.
template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// `status` with another message, and its code and payloads.
inline absl::Status Reworded(const absl::Status& status, std::string_view message) {
  absl::Status reworded(status.code(), message);
  status.ForEachPayload([&](std::string_view type, const absl::Cord& payload) {
    reworded.SetPayload(type, payload);
  });
  return reworded;
}

// `status` with "`subject`: " before its message.
inline absl::Status About(std::string_view subject, const absl::Status& status) {
  return status.ok() ? status : Reworded(status, absl::StrCat(subject, ": ", status.message()));
}

// `status` with `more` after its message.
inline absl::Status Appending(const absl::Status& status, std::string_view more) {
  return Reworded(status, absl::StrCat(status.message(), more));
}

template <class T>
absl::StatusOr<T> About(std::string_view subject, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return About(subject, result.status());
}

}  // namespace quantd
