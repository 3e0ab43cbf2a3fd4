// The page that --report writes.
#include <fmt/core.h>

#include <array>
#include <ctime>

#include "tools/check/charts.h"
#include "tools/check/report.h"

namespace pinion::check {
namespace {

constexpr const char* head = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Pinion check</title><style>
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --faint: #59636e; --rule: #d8dee4; --board: #f4f6f8;
  --fine: #2a7ad4; --good: #1a7f37; --slow: #f2b134; --warning: #9a6700; --bad: #cf222e }
@media (prefers-color-scheme: dark) { :root { --page: #14181d; --ink: #e6edf3; --faint: #9aa4af; --rule: #333b44;
  --board: #1d232a; --good: #4ac26b; --warning: #f2b134; --bad: #f0524f } }
body { margin: 0 auto; padding: 24px; max-width: 1100px; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 24px } h2 { margin: 32px 0 6px; font-size: 18px } h3 { margin: 12px 0 0; font-size: 15px }
p { margin: 4px 0; color: var(--faint) }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 6px 14px 6px 0; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top }
th { color: var(--faint); font-size: 12px } .figures :is(th, td), .severity { white-space: nowrap }
.figures :is(th, td):not(:first-child) { text-align: right } .severity { font-weight: 600 }
.ok { color: var(--good) } .warning { color: var(--warning) } .problem { color: var(--bad) }
code { font-size: 13px } .row { display: flex; flex-wrap: wrap; gap: 0 20px } .row > div { max-width: 100% }
svg { max-width: 100%; height: auto } text { font-size: 11px; fill: var(--ink) }
.board { fill: var(--board) } .fine rect { fill: var(--fine) } .untested rect { fill: var(--rule) }
.slow rect { fill: var(--slow) } .slow text { fill: #1c2128 } .failed rect { fill: var(--bad) } .failed text { fill: #fff }
.grid { stroke: var(--rule) } .rate { stroke: var(--faint); stroke-dasharray: 5 4 }
polygon { fill: currentColor; opacity: .13 } polyline { fill: none; stroke: currentColor; stroke-width: 2 }
.legend span { margin-right: 16px; white-space: nowrap }
.legend i { display: inline-block; width: 12px; height: 12px; margin-right: 6px; background: currentColor }
i.scale { width: 64px; background: linear-gradient(to right, #2a7ad414, #2a7ad4b3) }
i.slow { color: var(--slow) } i.failed { color: var(--bad) } i.untested { color: var(--rule) }
.path0 { color: #2a7ad4 } .path1 { color: #e06c00 } .path2 { color: #1f9d6b } .path3 { color: #b455c8 }
.path4 { color: #c9a100 } .path5 { color: #19a7bd } .path6 { color: #d9477e } .path7 { color: #7d8590 }
</style></head><body>
)";

// Commands stand between backquotes.
std::string prose(const std::string& text) {
  std::string html;
  bool in_code = false;
  for (const char c : html_text(text)) {
    in_code = in_code != (c == '`');
    html += c != '`' ? std::string(1, c) : in_code ? "<code>" : "</code>";
  }
  return html + (in_code ? "</code>" : "");
}

std::string findings_html(const Findings& findings) {
  std::string html = "<h2>Findings</h2><table>\n";
  for (const Finding& finding : findings) {
    html += fmt::format("<tr><td class=\"severity {0}\">{0}</td><td>{1}{2}</td></tr>\n",
                        name_of(finding.severity), prose(finding.text),
                        finding.cure.empty() ? "" : "<p>Cure: " + prose(finding.cure) + "</p>");
  }
  return html + "</table>\n";
}

std::string table_html(const std::vector<Row>& rows) {
  std::string html = R"(<div class="wide"><table class="figures">)";
  for (const Row& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row)
      html += fmt::format("<{0}>{1}</{0}>", &row == rows.data() ? "th" : "td", html_text(cell));
    html += "</tr>\n";
  }
  return html + "</table></div>\n";
}

std::string pairs_html(const Run& run, const Verdict& verdict) {
  std::string html =
      R"(<h2>Pairs</h2><p>Bandwidth of 1 MiB messages, from each row to each column. Point at a cell for its ports and latency.</p>
<p class="legend"><span><i class="scale"></i>up to the port's rate, or the best pair</span><span><i class="slow"></i>slow</span>)"
      R"(<span><i class="failed"></i>failed</span><span><i class="untested"></i>left out</span></p><div class="row">)";
  for (const Path& path : paths_of(run))
    html += fmt::format("<div><h3>{}</h3>{}</div>\n", path.name(), heat_map(run, verdict, path));
  return html + "</div>\n";
}

std::string curves_html(const Run& run) {
  const std::string latency = curves(run, Measure::latency);
  if (latency.empty()) return {};
  return fmt::format(
      R"(<h2>By message size</h2><p>The median pair, in a band from the worst to the best.</p><p class="legend">{}</p>
<div class="row"><div><h3>Latency, half a round trip</h3>{}</div><div><h3>Bandwidth</h3>{}</div></div>)",
      curve_legend(run), latency, curves(run, Measure::bandwidth));
}

std::string date_text() {
  const time_t now = time(nullptr);
  tm parts{};
  std::array<char, 32> text{};
  return {text.data(), strftime(text.data(), text.size(), "%Y-%m-%d %H:%M UTC", gmtime_r(&now, &parts))};
}

}  // namespace

std::string report_html(const Run& run, const Verdict& verdict) {
  std::string html = head + fmt::format("<h1 class=\"{}\">{}</h1><p>Pinion {} checked {}. {}.</p>\n",
                                        verdict.passed() ? "ok" : "problem", html_text(verdict.summary),
                                        PACKAGE_VERSION, scope_text(run), date_text());
  html += findings_html(verdict.findings);
  if (!run.tests.empty())
    html += "<h2>Paths</h2>" + table_html(path_table(run)) + pairs_html(run, verdict) + curves_html(run);
  return html + "</body></html>\n";
}

}  // namespace pinion::check
