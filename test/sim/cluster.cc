#include "test/sim/cluster.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "engine/wire/wire.h"
#include "observe/log.h"

namespace pinion::sim {
namespace {

constexpr uint16_t first_port = 7000;
constexpr uint64_t longest_step_ns = 100 * millisecond_ns;
constexpr unsigned polls_per_clock_read = 16;  // of the engine
constexpr unsigned steady_steps = 8;
constexpr size_t crowd = 16;
constexpr size_t most_distinct_warnings = 300;

Warnings* collected_warnings = nullptr;

bool is_verbose() {
  static const bool verbose = std::getenv("SIM_VERBOSE") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  return verbose;
}

void collect(LogLevel level, const LogSite& site, const char* line) noexcept {
  if (is_verbose()) {
    std::ignore = std::fprintf(stderr, "%12.6f %s: %s\n", static_cast<double>(world().now()) / second_ns,
                               host_name().c_str(), line);
  }
  const RunAs simulator(nullptr);
  if (site.hits == 0) return;
  if (level == LogLevel::warn) collected_warnings->shown.emplace_back(line);
  if (collected_warnings->distinct.size() < most_distinct_warnings) collected_warnings->distinct.insert(line);
}

// A warning that an earlier test has raised comes again only at debug level.
constexpr LogSink sink{[](LogLevel /*level*/) noexcept { return true; }, collect};

}  // namespace

bool Warnings::mention(std::string_view text) const {
  return std::ranges::any_of(distinct, [&](const std::string& line) { return line.find(text) != line.npos; });
}

Settings simulated_settings() { return {.link = LinkChoice::verbs, .monitor = MonitorChoice::external}; }

Cluster::Cluster(const std::string& name, uint64_t seed)
    : world(seed), title_(fmt::format("{}, seed {}", name, seed)) {
  set_crash_note(title_);
  collected_warnings = &warnings;
  set_log_sink(&sink);
  world.while_paused = [this] {
    for (Rank* rank : open_ranks_) {
      if (rank->can_run() && rank->busy_until_ns <= world.now()) rank->progress();
    }
  };
}

Cluster::~Cluster() {
  while (!open_ranks_.empty()) kill(open_ranks_.back()->seat);
  set_log_sink(nullptr);
}

Seat& Cluster::add_empty(Node& node, size_t home) {
  Address address = node.nics.at(home).ip;
  address.port = static_cast<uint16_t>(first_port + seats.size());
  return seats.emplace_back(Seat{seats.size(), node, address, nullptr, home});
}

Seat& Cluster::add(Node& node, size_t home) {
  Seat& seat = add_empty(node, home);
  start(seat);
  return seat;
}

void Cluster::start(Seat& seat) {
  seat.node.reachable = true;
  seat.rank = &ranks_.emplace_back(seat, settings, mr_mode, arena_);
  seat.rank->buffers.unmap_chance = unmap_chance;
  open_ranks_.push_back(seat.rank);
  by_process_[&seat.rank->process] = seat.rank;
}

void Cluster::close(Seat& seat) {
  Rank& rank = *std::exchange(seat.rank, nullptr);
  ledger.excuse(seat);
  open_ranks_.erase(std::find(open_ranks_.rbegin(), open_ranks_.rend(), &rank).base() - 1);
  by_process_.erase(&rank.process);
  rank.close();
  ledger.abandon(rank);
}

void Cluster::kill(Seat& seat) {
  world.kill(seat.rank->process);
  close(seat);
}

void Cluster::lose(Node& node) {
  world.lose(node);
  for (Seat& seat : seats) {
    if (&seat.node == &node && seat.rank != nullptr) close(seat);
  }
}

bool Cluster::poll(Rank& rank, unsigned times) {
  if (!rank.can_run() || rank.busy_until_ns > world.now() || (times == 1 && world.random.chance(0.2))) {
    rank.process.stir();
    return false;
  }
  bool progressed = false;
  if (!rank.is_asleep()) {
    for (; times != 0; --times) progressed |= rank.progress();
    if (progressed) {
      check_budget(rank);
      rank.process.stir();
    } else if (world.random.chance(sleep_chance)) {
      rank.try_to_sleep();
    }
  }
  return (!rank.completions.empty() && ledger.reap(rank)) || progressed;
}

void Cluster::check_budget(const Rank& rank) {
  const EndpointStats& stats = rank.stats();
  // Messages outlive their connection, so the floors of a peer that came back count again.
  const uint64_t floors =
      wire::credit_floor * stats.traffic[static_cast<size_t>(LinkKind::verbs)].connections.get();
  const uint64_t loans = rank.settings.unexpected_strict ? 0 : stats.loaned_bytes.get();
  const uint64_t allowed = rank.settings.unexpected_max_bytes + loans + floors;
  if (stats.unexpected_bytes.get() > allowed) {
    world.violation(fmt::format("{} holds {} unexpected bytes, and may hold {}", rank.seat.address.text(),
                                stats.unexpected_bytes.get(), allowed));
  }
}

// Steps are microseconds while the ranks are busy, and grow while they wait.
void Cluster::step() {
  const RunAs simulator(nullptr);
  // Where time is measured, they stay short while data is on a wire and for a little after.
  if (world.now() < world.wires_busy_until_ns) idle_steps_ = 0;
  const uint64_t shortest = (world.is_steady() ? 2 : 4) * microsecond_ns;
  const unsigned doublings =
      world.is_steady() ? std::max(idle_steps_, steady_steps) - steady_steps : idle_steps_;
  const uint64_t longest = std::min(longest_step_ns, shortest << std::min(doublings, 20U));
  world.advance(world.random.between(longest / 4, longest));
  if (after_world_runs) after_world_runs();
  bool busy = false;
  const bool timers_are_due = world.now() >= next_timers_ns_;
  if (timers_are_due) next_timers_ns_ = world.now() + longest_step_ns;
  const std::vector<Process*> stirred = std::exchange(world.stirred, {});
  for (Process* process : stirred) process->stirred = false;
  if (timers_are_due || open_ranks_.size() <= crowd) {
    for (Rank* rank : open_ranks_) busy |= poll(*rank, timers_are_due ? polls_per_clock_read : 1);
  } else {
    // In a crowd, empty polls would take most of the time.
    for (const Process* process : stirred) {
      if (const auto rank = by_process_.find(process); rank != by_process_.end())
        busy |= poll(*rank->second, 1);
    }
  }
  ledger.settle_writes();
  idle_steps_ = busy ? 0 : idle_steps_ + 1;
}

void Cluster::run_for(uint64_t duration_ns) {
  for (const uint64_t end = world.now() + duration_ns; ok() && world.now() < end;) step();
}

bool Cluster::run_until(const std::function<bool()>& done, uint64_t limit_ns, const char* goal) {
  idle_steps_ = 0;
  for (const uint64_t end = world.now() + limit_ns; ok() && !done(); step()) {
    if (world.now() <= end) continue;
    world.violation(fmt::format("{} ms were not enough to {}:{}{}", limit_ns / millisecond_ns, goal,
                                ledger.describe_unsettled(), census()));
  }
  return ok();
}

bool Cluster::settle(uint64_t limit_ns) {
  return run_until([this] { return ledger.is_settled(); }, limit_ns, "finish what was posted");
}

std::string Cluster::census() {
  constexpr size_t longest_text = 6000;
  std::string text;
  for (Rank* rank : open_ranks_) {
    if (text.size() < longest_text) text += rank->census();
  }
  return text;
}

bool Cluster::drain() {
  uint64_t last_received = UINT64_MAX;
  uint64_t quiet_since_ns = 0;
  const auto all_received = [&] {
    const uint64_t ends = ledger.tally().received + ledger.tally().failed;
    if (std::exchange(last_received, ends) != ends) {
      quiet_since_ns = world.now();
      for (Rank* rank : open_ranks_) {
        const size_t capacity = ledger.largest_next_message(rank->seat);
        for (size_t n = ledger.live_catch_alls(*rank, true); n < 2; ++n) {
          ledger.receive(*rank, {.capacity = capacity, .ignore = UINT64_MAX});
        }
        for (size_t n = ledger.live_catch_alls(*rank, false); n < 2; ++n) {
          ledger.receive(*rank, {.capacity = capacity, .tag = std::nullopt});
        }
      }
    }
    // Messages that nobody vouches for may still be on their way.
    return world.now() - quiet_since_ns > 6 * second_ns && ledger.is_settled();
  };
  if (!run_until(all_received, 300 * second_ns, "finish once the faults had stopped")) return false;
  ledger.cancel_all_receives();
  if (!run_until([this] { return ledger.live_operations() == 0 && census().empty(); }, 100 * second_ns,
                 "end every request")) {
    return false;
  }
  for (const Rank* rank : open_ranks_) {
    if (rank->transmits.value() + rank->transmits.errors() != rank->accepted_transmits) {
      world.violation(rank->seat.address.text() + " did not count each operation once");
    }
  }
  const auto is_replenished = [](const Rank* rank) { return rank->process.missing_receives() == 0; };
  if (!run_until([&] { return std::ranges::all_of(open_ranks_, is_replenished); }, 10 * second_ns,
                 "get every receive buffer back to the adapter")) {
    return false;
  }
  ledger.close_books();
  ranks_.remove_if([](const Rank& rank) { return !rank.is_open(); });
  return ok();
}

std::string Cluster::finish() {
  world.faults = {};
  if (ok()) run_until([this] { return census().empty(); }, 100 * second_ns, "end every request");
  if (ok()) ledger.close_books();
  // Polling thousands of ranks through each other's closing would take most of the run.
  while (!open_ranks_.empty()) {
    Seat& seat = open_ranks_.back()->seat;
    ok() && open_ranks_.size() <= crowd ? close(seat) : kill(seat);
  }
  world.advance(second_ns);
  for (const Rank& rank : ranks_) rank.buffers.check_free_blocks();
  if (const std::string leaks = world.leaks(); !leaks.empty()) world.violation("leaked: " + leaks);
  if (warnings.mention("leak")) world.violation("a census at close found a leak");

  std::string report;
  for (const std::string& violation : world.violations()) report += "\n" + violation;
  return ok() ? "" : title_ + report;
}

}  // namespace pinion::sim
