#include "tools/check/report.h"

#include <fmt/core.h>

#include <algorithm>

namespace pinion::check {
namespace {

std::string three_digits(double value, const char* unit) {
  return value < 999.5 ? fmt::format("{:.3g} {}", value, unit) : fmt::format("{:.0f} {}", value, unit);
}

}  // namespace

std::set<Path> paths_of(const Run& run) {
  std::set<Path> paths;
  for (const Test& test : run.tests) paths.insert(test.path);
  return paths;
}

PathFigures figures_of(const Run& run, const Path& path) {
  PathFigures figures;
  std::vector<uint64_t> latencies, speeds;
  for (const Test& test : run.tests) {
    if (test.path != path) continue;
    ++figures.tests;
    figures.rate = std::max(figures.rate, test.rate_bytes_per_second());
    if (!test.passed()) continue;
    latencies.push_back(test.sides[0].outcome.latency_ns);
    for (const Side& side : test.sides) speeds.push_back(side.outcome.bytes_per_second);
  }
  figures.passed = latencies.size();
  if (figures.passed == 0) return figures;
  std::ranges::sort(latencies);
  std::ranges::sort(speeds);
  figures.median_latency_ns = latencies[latencies.size() / 2];
  figures.worst_latency_ns = latencies.back();
  figures.median_speed = speeds[speeds.size() / 2];
  figures.worst_speed = speeds.front();
  figures.best_speed = speeds.back();
  return figures;
}

std::string speed_text(uint64_t bytes_per_second) {
  const double megabits = static_cast<double>(bytes_per_second) * 8e-6;
  return megabits < 999.5 ? three_digits(megabits, "Mb/s") : three_digits(megabits / 1000, "Gb/s");
}

std::string latency_text(uint64_t ns) {
  const double microseconds = static_cast<double>(ns) / 1000;
  return microseconds < 999.5 ? three_digits(microseconds, "us") : three_digits(microseconds / 1000, "ms");
}

std::string scope_text(const Run& run) {
  std::set<std::string> hosts;
  for (const Member& member : run.members) hosts.insert(member.host);
  std::set<uint32_t> tested;
  for (const Test& test : run.tests) tested.insert({test.sides[0].member, test.sides[1].member});
  std::string pairs = (run.pairs > 1 ? "all " : "") + counted(run.pairs, "pair");
  if (run.pairs < run.possible_pairs()) {
    pairs = fmt::format("a sample of {} of {}, covering {}", count_text(run.pairs),
                        counted(run.possible_pairs(), "pair"), counted(tested.size(), "process"));
  }
  return fmt::format("{} on {}; {}, in {}", counted(run.members.size(), "process"),
                     counted(hosts.size(), "node"), pairs, duration_text(run.elapsed_ns));
}

std::vector<Row> path_table(const Run& run) {
  std::vector<Row> rows{
      {"PATH", "INTACT", "8 B MEDIAN", "WORST", "1 MiB MEDIAN", "WORST", "OF THE PORT'S RATE"}};
  for (const Path& path : paths_of(run)) {
    const PathFigures figures = figures_of(run, path);
    Row row{path.name(), fmt::format("{} of {}", count_text(figures.passed), count_text(figures.tests)),
            "-",         "-",
            "-",         "-",
            "-"};
    if (figures.passed > 0) {
      row[2] = latency_text(figures.median_latency_ns);
      row[3] = latency_text(figures.worst_latency_ns);
      row[4] = speed_text(figures.median_speed);
      row[5] = speed_text(figures.worst_speed);
      if (path.kind == Path::Kind::rail) row[6] = "software adapter";
      if (figures.rate > 0)
        row[6] =
            fmt::format("{}% of {}", figures.median_speed * 100 / figures.rate, speed_text(figures.rate));
    }
    rows.push_back(row);
  }
  return rows;
}

std::string report_text(const Run& run, const Verdict& verdict, const Style& style) {
  return style.bold(fmt::format("Pinion {} checked {}", PACKAGE_VERSION, scope_text(run))) + "\n\n" +
         (run.tests.empty() ? "" : table_text("lrrrrrr", path_table(run), style) + "\n") +
         findings_text(verdict.findings, style) + "\n" + style.bold(printable(verdict.summary)) + "\n";
}

}  // namespace pinion::check
