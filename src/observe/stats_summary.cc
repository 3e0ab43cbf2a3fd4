// The lines that FI_PINION_STATS=yes prints. Scripts parse them: add keys at the end, and rename none.
#include <unistd.h>

#include <algorithm>
#include <string>
#include <tuple>

#include "base/os/system.h"
#include "observe/stats.h"
#include "observe/stats_fields.h"

namespace pinion {
namespace {

class SummaryLine {
 public:
  explicit SummaryLine(const char* record) : text_("pinion-stats") {
    add("record", record).add("host", host_name()).add("pid", static_cast<uint64_t>(getpid()));
  }

  SummaryLine& add(const std::string& key, std::string value) {
    std::ranges::replace_if(
        value, [](unsigned char c) { return c <= ' ' || c > '~' || c == '='; }, '_');
    text_ += " " + key + "=" + value;
    return *this;
  }
  SummaryLine& add(const std::string& key, uint64_t value) { return add(key, std::to_string(value)); }
  SummaryLine& add(const std::string& key, const Stat& value) { return add(key, value.get()); }

  // One write, so that the lines of several ranks do not mix.
  void print() {
    text_ += '\n';
    std::ignore = write(STDERR_FILENO, text_.data(), text_.size());
  }

 private:
  std::string text_;
};

void print_pool(const std::string& endpoint, const char* name, const PoolStats& pool) {
  SummaryLine("pool")
      .add("endpoint", endpoint)
      .add("pool", name)
      .add("in_use_bytes", pool.in_use_bytes)
      .add("pooled_bytes", pooled_bytes(pool))
      .add("peak_bytes", pool.peak_bytes)
      .print();
}

}  // namespace

void print_summary(const EndpointStats& stats) noexcept try {
  const std::string endpoint = stats.address.text();
  SummaryLine("endpoint")
      .add("endpoint", endpoint)
      .add("received_messages", stats.received_messages)
      .add("unexpected_messages", stats.unexpected_messages)
      .add("unexpected_bytes", stats.unexpected_bytes)
      .add("unexpected_peak_bytes", stats.unexpected_peak_bytes)
      .add("unexpected_budget_bytes", stats.unexpected_budget_bytes)
      .add("loaned_bytes", stats.loaned_bytes)
      .add("live_requests", total_requests(stats))
      .add("leaked_requests", stats.orphaned_requests)
      .add("peers", stats.peers)
      .add("failed_peers", stats.failed_peers)
      .print();
  for (size_t link = 0; link < link_kind_count; ++link) {
    SummaryLine line("link");
    line.add("endpoint", endpoint).add("link", name_of(static_cast<LinkKind>(link)));
    for (const auto& field : traffic_fields) line.add(field.name, stats.traffic[link].*field.member);
    line.print();
  }
  print_pool(endpoint, "unexpected", stats.unexpected_pool);
  print_pool(endpoint, "request", stats.request_pool);
} catch (const std::bad_alloc&) {
  return;  // A summary is not worth failing a close for.
}

void print_summary(const CacheStats& stats) noexcept try {
  const PinStats& pins = pin_stats();
  SummaryLine line("cache");
  line.add("monitor", monitor_name(pins));
  for (const auto& field : cache_fields) line.add(field.name, stats.*field.member);
  line.add("misses", total_misses(stats));
  for (size_t reason = 0; reason < miss_reason_count; ++reason) {
    line.add(std::string("misses_") + name_of(static_cast<MissReason>(reason)), stats.misses[reason]);
  }
  line.add("regions", stats.regions)
      .add("pinned_bytes", pins.pinned_bytes)
      .add("peak_pinned_bytes", pins.peak_bytes)
      .add("budget_bytes", pins.budget_bytes)
      .add("last_failure", name_of(static_cast<PinFailure>(pins.last_failure.get())))
      .print();
} catch (const std::bad_alloc&) {
  return;
}

}  // namespace pinion
