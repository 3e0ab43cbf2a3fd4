// One rdma_cm connection, as the connector and the endpoint's thread share it.
#pragma once

#include <cstdint>

#include "base/address.h"
#include "base/containers/list.h"
#include "device/cm.h"
#include "device/device.h"
#include "link/verbs/connect/handshake.h"
#include "link/verbs/queue/receive_pool.h"

namespace pinion::verbs {

// Why something ended. The text is static.
struct Failure {
  int error = 0;
  const char* reason = "";
};

enum class Phase : uint8_t {
  waiting,    // a dial that backs off, or yields to the peer's own request
  queued,     // a dial that waits for fewer handshakes to be in flight
  resolving,  // the address, then the route
  requested,
  accepted,  // the peer's request, not yet confirmed; its data may come first
  established,
  ended,
};

struct Connection {
  // It has no requests and no completions, so the endpoint need not know of it.
  [[nodiscard]] bool serves_rma() const noexcept { return purpose == Purpose::rma && !dialled; }
  [[nodiscard]] bool is_handshaking() const noexcept {
    return phase == Phase::resolving || phase == Phase::requested;
  }

  uint32_t key = 0;  // names it in the device's events
  Purpose purpose = Purpose::messages;
  bool dialled = false;
  Address peer;

  // Fixed, and readable without the lock, once the endpoint has had an event of it.
  uint32_t serial = 0;  // that we sent in our Hello
  Hello remote;
  ReadDepths reads;
  CmIdHandle id;
  QueuePair qp;           // empty for a dial that failed
  ReceiveSlots receives;  // posted by the connector, where there is no shared queue

  // The connector's, under its lock.
  Phase phase = Phase::waiting;
  bool was_established = false;
  bool last_receive = false;  // the queue pair takes no more buffers from the shared queue
  Failure failure;
  uint32_t attempts = 0;  // at dialling, this one included
  uint32_t related = 0;   // as in Hello
  uint64_t began_ns = 0;  // the first attempt, or the acceptance
  uint64_t due_ns = 0;    // when this phase times out, or 0
  // Joins a connection for messages and the one that serves its peer's RMA.
  Connection* partner = nullptr;
  ListHook peer_hook, phase_hook, mailbox_hook;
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
