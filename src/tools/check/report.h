// A run's results for people.
#pragma once

#include "tools/check/verdict.h"
#include "tools/text.h"

namespace pinion::check {

// Of the tests on one path that passed. Speeds are in bytes a second, of either direction.
struct PathFigures {
  size_t tests = 0, passed = 0;
  uint64_t median_latency_ns = 0, worst_latency_ns = 0;
  uint64_t median_speed = 0, worst_speed = 0, best_speed = 0;
  uint64_t rate = 0;  // as Test::rate_bytes_per_second, the highest
};

std::set<Path> paths_of(const Run& run);
PathFigures figures_of(const Run& run, const Path& path);

std::string speed_text(uint64_t bytes_per_second);  // "96.4 Gb/s", as ports are rated
std::string latency_text(uint64_t ns);              // "1.24 us"
// "4 processes on 2 nodes; all 6 pairs, in 12 s"
std::string scope_text(const Run& run);
// A row for each path, under a heading.
std::vector<Row> path_table(const Run& run);

std::string report_text(const Run& run, const Verdict& verdict, const Style& style);
// One page that needs no other file, and no script.
std::string report_html(const Run& run, const Verdict& verdict);

}  // namespace pinion::check
