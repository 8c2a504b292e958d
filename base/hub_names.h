// What Hugging Face's tools call a repository, and where this process's variables have them keep
// their files.
#pragma once

#include <string>
#include <string_view>

namespace quantd {

// OWNER/NAME, which may also be a relative path.
bool HasFormOfHubId(std::string_view text);

// HF_HOME.
std::string HubHome();
// Where `hf auth login` stores a token.
std::string HubTokenFile();
// Where `hf download` puts repositories, and the pieces that it makes their files of.
std::string HubCache();
std::string HubPiecesCache();

}  // namespace quantd
