// What an endpoint knows of one other. Made on first use; an address that is never used has none.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/address.h"
#include "base/containers/list.h"
#include "engine/backlog.h"
#include "engine/credit_ledger.h"
#include "engine/requests.h"
#include "link/link.h"

namespace pinion {

enum class Connection : uint8_t {
  none,
  connecting,
  open,
  retiring,  // we asked to end it, and start nothing until the peer answers
  closing,
};

// How far we have gone in asking for credit since we last got any.
enum class CreditPlea : uint8_t { none, wished, starved };

// The segmented message that is arriving. With neither destination it is being discarded.
struct Assembly {
  Receive* receive = nullptr;
  Arrival* arrival = nullptr;
  uint32_t received_bytes = 0;
  uint32_t length = 0;  // 0 between messages
  uint8_t flags = 0;
};

struct Peer : CreditAccount {
  Channel* channel = nullptr;
  TrafficStats* traffic = nullptr;
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  size_t credit = 0;         // ours to spend
  uint32_t eager_bytes = 0;  // the channel's limit, cut to what the protocol allows
  uint16_t acks_owed = 0;
  Connection connection = Connection::none;
  CreditPlea plea = CreditPlea::none;

  RequestQueue sends;
  RequestQueue fenced;     // a fenced operation and all that came after it
  RequestQueue one_sided;  // RMA and atomics, which need no credit
  RequestQueue awaiting_ack;
  RequestQueue awaiting_confirm;
  RequestQueue copying;        // sources with bytes to send
  RequestQueue stalled_sinks;  // with reads that the link could not take yet
  Backlog backlog;
  Assembly assembly;

  // Its requests, and the Arrivals counted by `held`, keep a peer alive.
  uint32_t receives = 0;
  uint32_t operations = 0;
  uint32_t fenced_operations = 0;
  uint32_t served = 0;  // transfers for its accesses to our regions
  uint32_t unanswered = 0;
  uint32_t matched_receives = 0;

  uint64_t connections = 0;
  uint64_t confirmed_sent = 0;
  uint64_t confirming_received = 0;
  size_t peak_held = 0;

  int failure = 0;           // why we are closing the connection
  int unreported_error = 0;  // for the inject that has been waiting to connect
  uint8_t link = 0;
  bool inject_waiting = false;
  bool blocked = false;  // which list `attention` is in
  bool credit_due = false;
  bool left_in_order = false;
  bool dead = false;     // a receive that names it must find out whether it is back
  bool removed = false;  // from the address table
  const char* failure_reason = "";

  // Of its oldest request. Valid during the survey for the statistics only.
  std::optional<WaitReason> oldest_wait;
  uint64_t oldest_born_ns = 0;

  ListHook attention;
  ListHook watched;
  Address address;

  [[nodiscard]] bool can_transmit() const noexcept {
    return connection == Connection::open || connection == Connection::retiring;
  }
  [[nodiscard]] bool has_traffic() const noexcept {
    return operations != 0 || served != 0 || matched_receives != 0 || assembly.length != 0;
  }
  [[nodiscard]] bool is_awaited() const noexcept { return has_traffic() || receives != 0; }
};

static_assert(sizeof(Peer) <= 512);

}  // namespace pinion
