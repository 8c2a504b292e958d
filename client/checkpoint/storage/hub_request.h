// Requests to the Hub's HTTP API, with the endpoint and the token that the `hf` command would use.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace quantd {

struct HubReply {
  std::string body;
  // With its "?". Empty unless there is a further page.
  std::string next_query;
};

// Gets the path that `parts` make, followed by `suffix`, which is escaped already. What the Hub
// refuses is kInvalidArgument. Thread-safe.
absl::StatusOr<HubReply> GetFromHub(std::initializer_list<std::string_view> parts,
                                    std::string_view suffix,
                                    std::optional<Remote::Range> range = std::nullopt);

std::string EscapedForUrl(std::string_view text);

}  // namespace quantd
