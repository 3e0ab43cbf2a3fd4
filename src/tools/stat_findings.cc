// Turns counters into causes.
#include <fmt/core.h>

#include <algorithm>

#include "base/os/system.h"
#include "observe/stats_fields.h"
#include "tools/advice.h"
#include "tools/job/waits.h"
#include "tools/lookups.h"
#include "tools/stat_report.h"

namespace pinion {
namespace {

// Less than these is the ordinary life of a job.
constexpr uint64_t notable_bytes = uint64_t{1} << 20;
constexpr uint64_t notable_requests = 1000;
constexpr uint64_t notable_wait_ns = second_ns;

void diagnose_misses(const CacheStats& cache, Findings& findings) {
  Lookups lookups{.hits = cache.hits.get()};
  std::ranges::transform(cache.misses, lookups.misses.begin(), &Stat::get);
  const std::optional<MissReason> reason = lookups.thrash_reason(notable_misses);
  if (!reason) return;
  const uint64_t misses = lookups.total_misses();
  const Advice advice = advice_for(*reason);
  findings.push_back(
      {severity_of(*reason), "cache",
       fmt::format("The registration cache missed {} of {}, and each miss pins memory anew. In "
                   "{} of them, a buffer missed because {}.",
                   count_text(misses), counted(misses + lookups.hits, "lookup"),
                   count_text(lookups.misses_for(*reason)), advice.cause),
       advice.cure});
}

void diagnose_pinning(const Snapshot& snapshot, Findings& findings) {
  const PinStats& pins = snapshot.pins();
  const auto failure = static_cast<PinFailure>(pins.last_failure.get());
  if (failure == PinFailure::none) return;
  const Advice advice = advice_for(failure);
  const bool recovered = snapshot.cache().failures.get() == 0;
  findings.push_back(
      {severity_of(failure), "pinning",
       fmt::format("Pinning {} was refused: {}.{} Pinned now: {}; peak: {}; memlock limit: {}.",
                   bytes_text(pins.last_wanted_bytes), advice.cause,
                   recovered ? " Pinion made room, at a cost in speed." : "", bytes_text(pins.pinned_bytes),
                   bytes_text(pins.peak_bytes), bytes_text(pins.memlock_bytes)),
       advice.cure});
}

void diagnose_leak(const EndpointStats& endpoint, Findings& findings) {
  const uint64_t leaked = endpoint.orphaned_requests.get();
  if (leaked == 0) return;
  findings.push_back(
      {Severity::problem, "leak",
       fmt::format("This is a leak: endpoint {} holds {} that no queue holds and nobody awaits.",
                   endpoint.address.text(), counted(leaked, "request")),
       "This is a fault in Pinion. Report it with this output and a trace (FI_PINION_TRACE). "
       "Closing the endpoint frees the memory."});
}

void diagnose_unexpected(const EndpointStats& endpoint, Findings& findings) {
  const uint64_t bytes = endpoint.unexpected_bytes.get();
  const uint64_t budget = endpoint.unexpected_budget_bytes.get();
  const auto peers = listed_peers(endpoint);
  const bool starving =
      std::ranges::any_of(peers, [](const PeerStats& peer) { return peer.starved.get() != 0; });
  const bool full = starving || endpoint.loaned_bytes.get() > 0 || bytes > budget / 4 * 3;
  if (bytes == 0 || (bytes < notable_bytes && !full)) return;

  std::string text = fmt::format(
      "This is a backlog, not a leak: {} arrived at {} before any receive, and {} {} of a "
      "budget of {}.",
      counted(endpoint.unexpected_messages.get(), "message"), endpoint.address.text(),
      endpoint.unexpected_messages.get() == 1 ? "holds" : "hold", bytes_text(bytes), bytes_text(budget));
  const auto top =
      std::ranges::max_element(peers, {}, [](const PeerStats& peer) { return peer.unexpected_bytes.get(); });
  if (top != peers.end() && top->unexpected_bytes.get() > 0) {
    text += fmt::format(" The most, {}, is from {}.", bytes_text(top->unexpected_bytes), top->address.text());
  }
  if (starving) text += " Senders are being held back.";
  if (endpoint.loaned_bytes.get() > 0) {
    text +=
        fmt::format(" {} is lent past the budget to avoid a deadlock.", bytes_text(endpoint.loaned_bytes));
  }
  std::string cure = "Post receives sooner, or slow the sender. FI_PINION_UNEXPECTED_MAX sets the budget";
  cure += endpoint.strict.get() != 0
              ? "; with FI_PINION_UNEXPECTED_STRICT nothing is lent, so the job can stall."
              : ", and FI_PINION_UNEXPECTED_STRICT=yes makes it a hard limit.";
  findings.push_back({full ? Severity::warning : Severity::note, "backlog", text, cure});
}

void diagnose_requests(const EndpointStats& endpoint, Findings& findings) {
  const uint64_t live = total_requests(endpoint);
  if (live < notable_requests || endpoint.orphaned_requests.get() > 0) return;
  const Stat* commonest = std::ranges::max_element(endpoint.live_requests, {}, &Stat::get);
  findings.push_back(
      {Severity::note, "backlog",
       fmt::format(
           "This is a backlog, not a leak: endpoint {} has {} unfinished (most are of kind {}), and each "
           "is still awaited. They hold {}.",
           endpoint.address.text(), counted(live, "request"),
           name_of(static_cast<RequestKind>(commonest - endpoint.live_requests)),
           bytes_text(endpoint.request_pool.in_use_bytes)),
       "If the number keeps rising, the application starts operations faster than they finish."});
}

void diagnose_pools(const EndpointStats& endpoint, Findings& findings) {
  const uint64_t pooled = pooled_bytes(endpoint.unexpected_pool) + pooled_bytes(endpoint.request_pool);
  if (pooled < notable_bytes) return;
  findings.push_back(
      {Severity::note, "pool",
       fmt::format("This is a pool, not a leak: endpoint {} keeps {} of free buffers from an "
                   "earlier burst. It reuses them, and while it is polled gives all but a spare back.",
                   endpoint.address.text(), bytes_text(pooled))});
}

void diagnose_growth(const Snapshot& snapshot, Findings& findings) {
  const size_t before = findings.size();
  uint64_t mapped = 0;
  uint64_t peak = 0;
  for (const EndpointStats* endpoint : snapshot.endpoints()) {
    diagnose_leak(*endpoint, findings);
    diagnose_unexpected(*endpoint, findings);
    diagnose_requests(*endpoint, findings);
    diagnose_pools(*endpoint, findings);
    for (const PoolStats* pool : {&endpoint->unexpected_pool, &endpoint->request_pool}) {
      mapped += pool->mapped_bytes.get();
      peak += pool->peak_bytes.get();
    }
  }
  if (findings.size() > before) return;
  findings.push_back(
      {Severity::ok, "memory",
       fmt::format("No backlog and no leak. Pinion's pools hold {} (peak {}) of the process's {}.",
                   bytes_text(mapped), bytes_text(peak), bytes_text(snapshot.resident_bytes))});
}

Advice advice_for_wait(WaitReason reason) {
  switch (reason) {
    case WaitReason::message:
      return {"a message from", "If it should have come, check that the sender's tag and destination match."};
    case WaitReason::connection:
      return {"a connection to", "Check that the peer is alive, and run `pinion doctor` on both nodes."};
    case WaitReason::credit:
      return {
          "credit from",
          "The peer's budget for unexpected messages is full, or it is not polling. Have it post receives, "
          "or raise its FI_PINION_UNEXPECTED_MAX."};
    case WaitReason::room:
      return {"room in the queue to", "The peer is not draining its queue: run `pinion stat` on it."};
    case WaitReason::match:
      return {"a matching receive at",
              "The peer has not posted a receive for this message, or is not polling."};
    case WaitReason::adapter:
      return {"the adapter to finish a transfer with",
              "Check the port and the network with `pinion doctor`."};
    case WaitReason::fence:
      return {"earlier operations, because of a fence, to", "Run `pinion stat` on the peer."};
    case WaitReason::peer:
    case WaitReason::nothing:
      break;
  }
  return {"an answer from",
          "If the peer computes without polling, do not give it FI_PINION_PROGRESS=manual."};
}

void diagnose_polling(const Snapshot& snapshot, Findings& findings) {
  const std::vector<const EndpointStats*> endpoints = snapshot.endpoints();
  const auto idle_ns = [&snapshot](const EndpointStats* each) { return snapshot.ns_since(each->polled_ns); };
  const auto has_peers = [](const EndpointStats* each) { return each->connected_peers.get() > 0; };
  // MPI libraries open endpoints that they never use. One without peers is worth a word only in a process
  // that shows no other sign of life.
  const bool dormant = std::ranges::none_of(endpoints, [&](const EndpointStats* each) {
    return has_peers(each) || idle_ns(each) < notable_wait_ns;
  });
  for (const EndpointStats* endpoint : endpoints) {
    if (idle_ns(endpoint) < notable_wait_ns || !(has_peers(endpoint) || dormant)) continue;
    findings.push_back(
        {Severity::note, "polling",
         fmt::format("The application has not polled endpoint {} for {}: it is computing, or asleep in a "
                     "blocking call. {}",
                     endpoint->address.text(), duration_text(idle_ns(endpoint)),
                     dormant ? "No peer has connected to it." : "Its figures by peer may be as old."),
         dormant ? "" : "If peers wait for it while it computes, do not set FI_PINION_PROGRESS=manual."});
  }
}

void diagnose_stalls(const Snapshot& snapshot, const EndpointStats& endpoint, Findings& findings) {
  const std::string name = endpoint.address.text();
  const uint64_t idle_ns = snapshot.ns_since(endpoint.polled_ns);
  for (const PeerStats& peer : listed_peers(endpoint)) {
    const WaitReason reason = waiting_for(peer);
    const uint64_t waited_ns = snapshot.ns_since(peer.waiting_since_ns);
    // A wait that was seen only briefly before polling ceased may well be over.
    if (reason == WaitReason::nothing || waited_ns < idle_ns + notable_wait_ns) continue;
    const Advice advice = advice_for_wait(reason);
    const auto wait = std::ranges::find(snapshot.waits, &peer, &Wait::row);
    std::string whom = peer.address.text();
    if (wait != snapshot.waits.end())
      whom += (wait->peer_pid ? " (" + peer_name(*wait) + ")" : "") + tag_text(snapshot, *wait);
    findings.push_back({reason == WaitReason::message ? Severity::note : Severity::warning, "stall",
                        fmt::format("Endpoint {} has waited {} for {} {}.", name, duration_text(waited_ns),
                                    advice.cause, whom),
                        advice.cure});
  }
  if (const uint64_t failed = endpoint.failed_peers.get(); failed > 0) {
    findings.push_back({Severity::warning, "peers",
                        fmt::format("Endpoint {} has lost {}.", name, counted(failed, "peer")),
                        "The job's error output names each one and the cause."});
  }
}

}  // namespace

Findings diagnose(const Snapshot& snapshot) {
  Findings findings;
  if (snapshot.stopped) {
    findings.push_back({Severity::warning, "stopped",
                        "The process is stopped, so its peers may be waiting for it.",
                        fmt::format("Leave the debugger, or run `kill -CONT {}`.", snapshot.pid)});
  }
  if (snapshot.cycle) findings.push_back(snapshot.cycle->finding);
  diagnose_pinning(snapshot, findings);
  diagnose_misses(snapshot.cache(), findings);
  diagnose_growth(snapshot, findings);
  for (const EndpointStats* endpoint : snapshot.endpoints()) diagnose_stalls(snapshot, *endpoint, findings);
  if (!snapshot.stopped) diagnose_polling(snapshot, findings);
  const uint64_t unlisted =
      snapshot.segment->endpoints.unlisted.get() + snapshot.segment->caches.unlisted.get();
  if (unlisted > 0) {
    findings.push_back({Severity::note, "unlisted",
                        fmt::format("The table of counters is full. Endpoints and caches left out until they "
                                    "close: {}.",
                                    count_text(unlisted))});
  }
  std::ranges::stable_sort(findings, std::greater{}, &Finding::severity);
  return findings;
}

}  // namespace pinion
