// Turns the events of a trace into counts and findings.
#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "tools/advice.h"
#include "tools/text.h"
#include "tools/trace_report.h"

namespace pinion {
namespace {

constexpr size_t listed_buffers = 10;
constexpr size_t explained_buffers = 3;
// A buffer misses once when new, and may again as its range and rights grow.
constexpr uint64_t notable_buffer_misses = 5;

void count_lookup(const TraceRecord& record, Lookups& lookups) {
  if (record.event == TraceEvent::hit) {
    ++lookups.hits;
  } else if (record.detail < miss_reason_count) {
    ++lookups.misses.at(record.detail);
  }
}

void follow_buffers(const TraceFile& trace, TraceReport& report) {
  std::unordered_map<uint64_t, BufferHistory> buffers;
  for (const TraceRecord& record : trace.records) {
    if (record.event == TraceEvent::pin_failure) {
      PinFailures& failures = report.pin_failures[static_cast<PinFailure>(record.detail)];
      ++failures.count;
      failures.largest_bytes = std::max(failures.largest_bytes, record.amount);
    } else if (record.event == TraceEvent::hit || record.event == TraceEvent::miss) {
      BufferHistory& buffer = buffers[record.subject];
      buffer.address = record.subject;
      buffer.length = std::max(buffer.length, record.amount);
      count_lookup(record, buffer.lookups);
      count_lookup(record, report.lookups);
    }
  }
  report.buffer_count = buffers.size();
  for (const auto& [address, buffer] : buffers) report.buffers.push_back(buffer);
  std::ranges::sort(report.buffers, std::greater{}, [](const BufferHistory& buffer) {
    return std::tuple(buffer.lookups.total_misses(), buffer.lookups.hits, buffer.address);
  });
  report.buffers.resize(std::min(report.buffers.size(), listed_buffers));
}

void follow_requests(const TraceFile& trace, TraceReport& report) {
  struct Live {
    uint64_t since_ns;
    const TraceRecord* last;
  };
  std::unordered_map<uint64_t, Live> live;
  bool receive_failed = false;
  for (const TraceRecord& record : trace.records) {
    if (record.event == TraceEvent::cancel && std::exchange(receive_failed, false)) {
      --report.requests[RequestKind::receive].failed;
      ++report.requests[RequestKind::receive].cancelled;
    }
    if (record.event != TraceEvent::request) continue;
    if (kind_of(record) == RequestKind::receive) receive_failed = state_of(record) == RequestState::failed;
    Live& request = live.try_emplace(record.subject, Live{record.time_ns, &record}).first->second;
    request.last = &record;
    if (!is_final(state_of(record))) continue;
    RequestHistory& history = report.requests[kind_of(record)];
    ++(state_of(record) == RequestState::done ? history.done : history.failed);
    history.longest_ns =
        std::max(history.longest_ns, record.time_ns - std::min(record.time_ns, request.since_ns));
    live.erase(record.subject);
  }
  for (const auto& [id, request] : live) {
    ++report.requests[kind_of(*request.last)].unfinished[state_of(*request.last)];
  }
}

void explain_gaps(const TraceFile& trace, Findings& findings) {
  if (trace.cut_off > 0) {
    findings.push_back(
        {Severity::problem, "file",
         fmt::format("The file is truncated and lacks {}. What is left was read.",
                     counted(trace.cut_off, "event")),
         "If it was copied, copy it again. If it was emptied during the job, those events are gone."});
  } else if (trace.header.finished == 0) {
    findings.push_back({Severity::note, "file",
                        "The process crashed, was killed or is still running. The trace was read up to its "
                        "last whole event."});
  }
  if (trace.overwritten > 0) {
    findings.push_back({Severity::note, "file",
                        fmt::format("The file was full, so the oldest {} gave way to newer ones.",
                                    counted(trace.overwritten, "event"))});
  }
}

void explain_misses(const TraceReport& report, Findings& findings) {
  Lookups unexplained = report.lookups;
  std::optional<MissReason> last_reason;
  const auto add = [&](MissReason reason, const std::string& lead) {
    const Advice advice = advice_for(reason);
    const bool repeated = std::exchange(last_reason, reason) == reason;
    findings.push_back({severity_of(reason), "cache", fmt::format("{} {}.", lead, advice.cause),
                        repeated ? "" : advice.cure});
  };
  for (size_t index = 0; index < std::min(report.buffers.size(), explained_buffers); ++index) {
    const BufferHistory& buffer = report.buffers[index];
    const std::optional<MissReason> reason = buffer.lookups.thrash_reason(notable_buffer_misses);
    if (!reason) continue;
    add(*reason, fmt::format("The buffer at {:#x} ({}) missed {}:", buffer.address, bytes_text(buffer.length),
                             times_text(buffer.lookups.total_misses())));
    std::ranges::transform(unexplained.misses, buffer.lookups.misses, unexplained.misses.begin(),
                           std::minus{});
  }
  // Thrashing can also be spread thinly over many buffers.
  if (const std::optional<MissReason> reason = unexplained.thrash_reason(notable_misses)) {
    add(*reason, fmt::format("{} are spread over many buffers. In {} of them, a buffer missed because",
                             counted(unexplained.total_misses(), last_reason ? "further miss" : "miss"),
                             count_text(unexplained.misses_for(*reason))));
  }
}

void explain_pin_failures(const TraceReport& report, Findings& findings) {
  for (const auto& [cause, failures] : report.pin_failures) {
    const Advice advice = advice_for(cause);
    findings.push_back({severity_of(cause), "pinning",
                        fmt::format("Pinning was refused {}, for up to {}: {}.", times_text(failures.count),
                                    bytes_text(failures.largest_bytes), advice.cause),
                        advice.cure});
  }
}

void explain_requests(const TraceReport& report, Findings& findings) {
  std::vector<std::string> failed;
  std::vector<std::string> unfinished;
  for (const auto& [kind, history] : report.requests) {
    // A source or a sink that fails takes its operation with it, if it has one in this process.
    const bool operation = kind != RequestKind::source && kind != RequestKind::sink;
    if (operation && history.failed > 0) failed.push_back(counted(history.failed, name_of(kind)));
    for (const auto& [state, count] : history.unfinished) {
      unfinished.push_back(fmt::format("{} in state {}", counted(count, name_of(kind)), name_of(state)));
    }
  }
  if (!failed.empty()) {
    findings.push_back({Severity::warning, "requests", "Ended in an error: " + joined(failed) + ".",
                        "The application got the cause from fi_cq_readerr. A lost peer is also named in the "
                        "job's error output."});
  }
  if (unfinished.empty()) return;
  findings.push_back({Severity::note, "requests",
                      "Unfinished where the trace ends, or dropped by a close: " + joined(unfinished) + "."});
}

}  // namespace

TraceReport analyse(const TraceFile& trace) {
  TraceReport report;
  if (!trace.records.empty()) {
    const auto [first, last] = std::ranges::minmax(trace.records, {}, &TraceRecord::time_ns);
    report.duration_ns = last.time_ns - first.time_ns;
  }
  for (const TraceRecord& record : trace.records) ++report.events[record.event];
  follow_buffers(trace, report);
  follow_requests(trace, report);

  explain_pin_failures(report, report.findings);
  explain_misses(report, report.findings);
  explain_requests(report, report.findings);
  if (report.findings.empty()) {
    report.findings.push_back(
        {Severity::ok, "trace",
         "No buffer keeps missing, no pin was refused, and no request failed or is unfinished."});
  }
  explain_gaps(trace, report.findings);
  return report;
}

}  // namespace pinion
