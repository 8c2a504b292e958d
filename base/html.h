// What quantd's web pages have in common.
#pragma once

#include <string>
#include <string_view>

namespace quantd {

std::string EscapeHtml(std::string_view text);

// The start of a page that loads nothing and runs no script, up to its heading.
std::string PageHead(std::string_view title, std::string_view own_style);

}  // namespace quantd
