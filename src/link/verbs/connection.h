// One rdma_cm connection, as the connector and the endpoint's thread share it.
#pragma once

#include <boost/container/static_vector.hpp>
#include <cstdint>

#include "base/address.h"
#include "base/containers/list.h"
#include "device/cm.h"
#include "device/device.h"
#include "link/verbs/handshake.h"
#include "link/verbs/sizing.h"

namespace pinion::verbs {

class Lane;
class VerbsChannel;

// Why something ended. The text is static.
struct Failure {
  int error = 0;
  const char* reason = "";
};

using ReceiveSlots = boost::container::static_vector<uint32_t, max_peer_receives>;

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
  uint32_t key = 0;
  Purpose purpose = Purpose::messages;
  bool dialled = false;
  Address peer;

  // Fixed, and readable without the lock, once the connection has been in the news.
  uint32_t serial = 0;
  Hello remote;
  ReadDepths reads;
  CmIdHandle id;
  QueuePair qp;           // empty for a dial that failed
  ReceiveSlots receives;  // posted by the connector, where there is no shared queue

  // The connector's, under its lock.
  Phase phase = Phase::waiting;
  bool was_established = false;
  bool last_receive = false;
  Failure failure;
  uint32_t attempts = 0;
  uint32_t related = 0;
  uint64_t began_ns = 0;
  uint64_t due_ns = 0;
  // Joins a connection for messages and the one that serves its peer's RMA.
  Connection* partner = nullptr;
  ListHook peer_hook, phase_hook, news_hook;

  // The endpoint's.
  VerbsChannel* dialler = nullptr;
  Lane* lane = nullptr;
};

// The state of a connection that has changed.
struct News {
  Connection* connection;
  bool established;
  bool ended;
  bool last_receive;
  Failure failure;
};

}  // namespace pinion::verbs
