#include "base/hub_names.h"

#include "base/program.h"
#include "re2/re2.h"

namespace quantd {

bool HasFormOfHubId(std::string_view text) {
  return RE2::FullMatch(text, R"(\w[\w.-]*/\w[\w.-]*)") && !text.ends_with(".safetensors");
}

std::string HubHome() {
  return Variable("HF_HOME",
                  Variable("XDG_CACHE_HOME", Variable("HOME") + "/.cache") + "/huggingface");
}

std::string HubTokenFile() { return Variable("HF_TOKEN_PATH", HubHome() + "/token"); }

std::string HubCache() {
  return Variable("HF_HUB_CACHE", Variable("HUGGINGFACE_HUB_CACHE", HubHome() + "/hub"));
}

std::string HubPiecesCache() { return Variable("HF_XET_CACHE", HubHome() + "/xet"); }

}  // namespace quantd
