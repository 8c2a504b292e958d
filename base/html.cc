#include "base/html.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"

namespace quantd {

std::string EscapeHtml(std::string_view text) {
  return absl::StrReplaceAll(text,
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

std::string PageHead(std::string_view title, std::string_view own_style) {
  return absl::Substitute(R"(<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>$0</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1100px; margin: 2em auto; padding: 0 1em }
svg { width: 100%; font-size: 12px } svg text { fill: #4a5568 }
table { border-collapse: collapse; width: 100% } pre { overflow-x: auto; font-size: 12px }
th, td { text-align: left; vertical-align: top; padding: .3em .7em; border-bottom: 1px solid #e2e6ec; overflow-wrap: anywhere }
small { display: block; color: #4a5568; font-size: 12px } summary { cursor: pointer; margin: .6em 0 }
.key { display: inline-block; margin-right: 1.2em }$1</style>
<h1>$0</h1>
)",
                          EscapeHtml(title), own_style);
}

}  // namespace quantd
