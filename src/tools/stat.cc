// `pinion stat`: chooses the processes and the format, and repeats under --watch.
#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "base/error.h"
#include "tools/commands.h"
#include "tools/json.h"
#include "tools/stat_report.h"

namespace pinion {
namespace {

std::string report(const StatOptions& options) {
  std::vector<Snapshot> snapshots;
  if (options.pid) {
    snapshots.push_back(take_snapshot(*options.pid));
  } else {
    snapshots = take_all_snapshots();
  }
  if (options.prometheus) return prometheus_text(snapshots);
  if (options.json) return stat_json(snapshots);
  const Style style = Style::of_stdout();
  return options.pid ? process_text(snapshots.front(), style) : process_list_text(snapshots, style);
}

void watch(const StatOptions& options) {
  const bool redraw = !options.json && isatty(STDOUT_FILENO) != 0;
  for (bool first = true;; first = false) {
    std::string text;
    try {
      text = report(options);
    } catch (const Error& error) {
      if (first || error.code() == EPROTO) throw;
      // An exiting process loses its descriptors, then its owner, then its entry.
      print_error(fmt::format("process {} has ended", options.pid.value_or(0)));
      return;
    }
    const char* separator = first || options.json ? "" : "\n";
    print_out((redraw ? "\033[H\033[2J" : separator) + text);
    std::this_thread::sleep_for(std::chrono::duration<double>(options.interval_s));
  }
}

}  // namespace

ExitCode run_stat(const StatOptions& options) {
  if (options.watch) {
    watch(options);
  } else {
    print_out(report(options));
  }
  return ExitCode::success;
}

}  // namespace pinion
