// The credentials that a daemon's jobs use, which are not for their clients to see.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace quantd {

// Where the Hub's and AWS's tools look for them. Some may not be there.
std::vector<std::string> CredentialPaths();

// Takes them out of text, as they were when this was made. A store or a library may quote one in an
// error.
class Redactor {
 public:
  Redactor();

  // The result is UTF-8 too.
  std::string operator()(std::string_view text) const;

 private:
  void Add(std::string_view secret);

  std::vector<std::pair<std::string, std::string>> replacements_;
};

}  // namespace quantd
