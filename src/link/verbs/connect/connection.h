// One rdma_cm connection, as the connector and the endpoint's thread share it.
#pragma once

#include <cstdint>

#include "base/address.h"
#include "base/containers/list.h"
#include "device/cm.h"
#include "device/device.h"
#include "link/verbs/connect/dial_clocks.h"
#include "link/verbs/connect/handshake.h"
#include "link/verbs/connect/routes.h"

namespace pinion::verbs {

// Why something ended. The text is static.
struct Failure {
  int error = 0;
  const char* reason = "";
};

enum class Phase : uint8_t {
  waiting,    // a dial that backs off, or yields to the peer's own request
  queued,     // a dial that waits for fewer handshakes to be in flight
  resolving,  // the address
  routing,
  requested,
  accepted,  // the peer's request, not yet confirmed; its data may come first
  established,
  ended,
};

struct Connection {
  // It has no requests and no completions, so the endpoint need not know of it.
  [[nodiscard]] bool serves_lane() const noexcept { return !carries_packets() && !dialled; }
  [[nodiscard]] bool carries_packets() const noexcept { return purpose <= Purpose::replace; }
  [[nodiscard]] Path path() const noexcept { return {rail->index, remote.rail}; }
  [[nodiscard]] bool is_handshaking() const noexcept {
    return phase >= Phase::resolving && phase <= Phase::requested;
  }
  // A session makes its own attempts, on every rail.
  [[nodiscard]] bool makes_one_attempt() const noexcept {
    return purpose == Purpose::knock || (carries_packets() && first_key != 0);
  }

  uint32_t key = 0;  // names it in the device's events
  Purpose purpose = Purpose::messages;
  bool dialled = false;
  bool outlives_qp = false;  // a session has it, and will release it; for the endpoint's thread only
  Address peer;              // its name, which is its home rail's
  uint32_t first_key = 0;    // of the connection that began its session; 0 for that one

  // Fixed, and readable without the lock, once the endpoint has had an event of it.
  Rail* rail = nullptr;
  uint32_t serial = 0;  // that we sent in our Hello
  Hello remote;
  ReadDepths reads;
  CmIdHandle id;
  QueuePair qp;           // empty for a dial that failed
  ReceiveSlots receives;  // posted by the connector, where there is no shared queue

  // The connector's, under its lock.
  Phase phase = Phase::waiting;
  bool was_established = false;
  bool session_ended = false;
  bool patient = false;       // its peer's node answers, so its attempt lasts long
  bool last_receive = false;  // the queue pair takes no more buffers from the shared queue
  bool node_answers = false;  // a knock has shown it, during this attempt
  bool has_turn = false;      // it counts among the handshakes in flight
  CmIdHandle knock;           // while a request is overdue
  DialClocks clocks;
  Failure failure;
  Address target;         // of a dial
  uint32_t detours = 0;   // attempts that found no way, each of which moves a first dial to another rail
  uint32_t related = 0;   // as in Hello
  uint64_t began_ns = 0;  // the acceptance
  uint64_t due_ns = 0;    // when this phase times out, or 0
  // The keys of the connections that serve the lanes of its session's peer: for RMA, then by our rail.
  std::array<uint32_t, 1 + max_rails> served_lanes{};
  ListHook peer_hook, phase_hook, wait_hook, mailbox_hook;
};

// The state of a connection that has changed.
struct ConnectionEvent {
  Connection* connection;
  bool established;
  bool ended;
  bool last_receive;
  Failure failure;
};

}  // namespace pinion::verbs
