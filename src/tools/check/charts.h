// The pictures of the HTML report, as SVG. Their colours are classes of the page's style sheet.
#pragma once

#include "tools/check/verdict.h"

namespace pinion::check {

// For text and attributes alike.
std::string html_text(const std::string& text);

// Bandwidth from each row to each column: of processes in a small run, and of nodes in a large one.
std::string heat_map(const Run& run, const Verdict& verdict, const Path& path);

enum class Measure : uint8_t { latency, bandwidth };
// Against message size: each path's median, in a band from its worst pair to its best. Empty without data.
std::string curves(const Run& run, Measure measure);
// Which colour is which path.
std::string curve_legend(const Run& run);

}  // namespace pinion::check
