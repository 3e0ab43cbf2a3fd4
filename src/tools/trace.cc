// `pinion trace`, and its report for people.
#include <fmt/core.h>

#include "tools/commands.h"
#include "tools/json.h"
#include "tools/text.h"
#include "tools/trace_report.h"

namespace pinion {
namespace {

std::string cache_text(const TraceReport& report, const Style& style) {
  std::vector<std::string> totals;
  for (const auto& [event, count] : report.events) {
    if (event == TraceEvent::request || event == TraceEvent::cancel) continue;
    totals.push_back(counted(count, event == TraceEvent::pin_failure ? "refusal" : name_of(event)));
  }
  const std::string heading = style.bold("Registration cache");
  if (totals.empty()) return heading + ": no events, as only large transfers over verbs use it\n";
  std::vector<Row> rows{{"BUFFER", "SIZE", "HITS", "MISSES", "MOSTLY"}};
  for (const BufferHistory& buffer : report.buffers) {
    const uint64_t misses = buffer.lookups.total_misses();
    rows.push_back({fmt::format("{:#x}", buffer.address), bytes_text(buffer.length),
                    count_text(buffer.lookups.hits), count_text(misses),
                    misses > 0 ? name_of(buffer.lookups.commonest_reason()) : "-"});
  }
  std::string text = fmt::format("{}\n  {}\n", heading, joined(totals));
  if (!report.buffers.empty()) text += "\n" + table_text("lrrrl", rows, style);
  const uint64_t unlisted = report.buffer_count - report.buffers.size();
  return unlisted > 0 ? fmt::format("{}  and {}\n", text, counted(unlisted, "more buffer")) : text;
}

std::string requests_text(const TraceReport& report, const Style& style) {
  if (report.requests.empty()) return "";
  std::vector<Row> rows{{"KIND", "DONE", "FAILED", "CANCELLED", "UNFINISHED", "LONGEST"}};
  for (const auto& [kind, history] : report.requests) {
    uint64_t unfinished = 0;
    for (const auto& [state, count] : history.unfinished) unfinished += count;
    rows.push_back(
        {name_of(kind), count_text(history.done), count_text(history.failed), count_text(history.cancelled),
         count_text(unfinished),
         history.done + history.failed + history.cancelled > 0 ? duration_text(history.longest_ns) : "-"});
  }
  return "\n" + style.bold("Requests") + " (an operation that completes at once makes none)\n" +
         table_text("lrrrrr", rows, style);
}

std::string trace_text(const TraceFile& trace, const TraceReport& report, const Style& style) {
  return style.bold(fmt::format("Trace of process {} on {}", trace.header.pid, printable(trace.host))) +
         fmt::format(": {} in {}\n\n", counted(trace.records.size(), "event"),
                     duration_text(report.duration_ns)) +
         cache_text(report, style) + requests_text(report, style) + "\n" + style.bold("Findings") + "\n" +
         findings_text(report.findings, style);
}

}  // namespace

ExitCode run_trace(const TraceOptions& options) {
  const TraceFile trace = read_trace(options.path);
  if (!options.perfetto_path.empty()) export_timeline(trace, options.perfetto_path);
  const TraceReport report = analyse(trace);
  print_out(options.json ? trace_json(trace, report) : trace_text(trace, report, Style::of_stdout()));
  if (!options.json && !options.perfetto_path.empty()) {
    print_out(fmt::format("\nWrote {}: open it at ui.perfetto.dev.\n", printable(options.perfetto_path)));
  }
  if (trace.cut_off == 0) return ExitCode::success;
  print_error(fmt::format("{} is truncated: it holds {} of {}", trace.path, count_text(trace.records.size()),
                          counted(trace.header.events - trace.overwritten, "event")));
  return ExitCode::problem;
}

}  // namespace pinion
