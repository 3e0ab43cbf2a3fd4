// What an endpoint knows of one other. Each component has a part of it, which all may read and it alone
// writes.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/address.h"
#include "engine/request/requests.h"
#include "engine/wire/backlog.h"

namespace pinion {

template <class State, class Owner>
class PeerPart {
 public:
  PeerPart() = default;
  explicit PeerPart(const State& state) noexcept : state_(state) {}

  const State* operator->() const noexcept { return &state_; }

 private:
  friend Owner;
  State& edit() noexcept { return state_; }

  State state_;
};

struct Member;

struct IdentityState {
  fi_addr_t index = FI_ADDR_NOTAVAIL;  // in the address table
  Peer* source = nullptr;              // what a receive names to get its messages; by default itself
  Member* member = nullptr;            // the endpoint whose peer it is
  // Itself, or context 0 of the scalable endpoint of which it is a later context. Only that one has an index.
  Peer* first_context = nullptr;
  Address address;
  uint32_t followers = 0;  // the other peers whose source or first context it is
  bool removed = false;    // from the address table
};

struct ConnectionState {
  enum class Phase : uint8_t {
    none,
    connecting,
    open,
    retiring,  // we asked to end it, and start nothing until the peer answers
    closing,
  };

  Phase phase = Phase::none;
  uint8_t link = 0;             // the position of the channel's link in the order of preference
  bool inject_waiting = false;  // one was refused for want of a connection
  bool left_in_order = false;   // the last connection ended with a goodbye
  bool dead = false;            // a receive that names it must find out whether it is back
  bool given_up = false;        // its connection ends, or has ended, only because it was idle
  int unreported_error = 0;     // for that inject's next try
  Channel* channel = nullptr;   // from the dial on
  Failure failure;              // why we are closing it
};

struct IdleState {
  uint64_t since_ns = 0;    // when `activity` was last seen to change, or a receive began to wait
  uint32_t activity = 0;    // of its channel
  uint16_t connection = 0;  // which channel that is, from 1 on
  bool is_awaited = false;  // by a receive, before that channel is made
};

struct OutboxState {
  Channel* channel = nullptr;  // from its opening to its end
  TrafficStats* traffic = nullptr;
  uint32_t eager_bytes = 0;  // the most payload that goes in one packet
  bool writable = false;
  uint64_t connection = 0;  // counts the channels that have ended
  Backlog backlog;
  Failure fault;  // why the connection cannot go on, until Connections has closed it
};

// All the credit that exists for one peer is its window. It is held by unexpected messages, owed to the peer,
// or at the peer for it to spend. All amounts are bytes of credit.
struct CreditAccount {
  Peer* peer = nullptr;
  size_t window = wire::credit_floor;
  size_t held = 0;
  size_t owed = 0;
  size_t wanted = 0;      // the cost of the message that a starved peer cannot send
  uint64_t stuck_ns = 0;  // polling time for which it has been starved with none of its messages taken
  bool connected = false;
  bool recalled = false;
  uint8_t reported = 0;  // a bit for each Stall that the user has heard of
  ListHook starved;
  ListHook above_floor;

  [[nodiscard]] size_t at_peer() const noexcept { return window - held - owed; }
};

struct FlowState {
  // How far we have gone in asking for credit since we last got any.
  enum class Asked : uint8_t { nothing, without_waiting, and_waiting };

  size_t credit = 0;       // ours to spend
  uint16_t acks_owed = 0;  // for its messages marked wants_ack
  Asked asked = Asked::nothing;
  bool credit_due = false;           // what it is owed should not wait for another packet
  uint64_t confirming_received = 0;  // its messages so marked, on this connection
  size_t peak_held = 0;
  CreditAccount account;
};

struct TransmitState {
  uint32_t live = 0;          // sends, RMA and atomics that have not completed
  uint32_t fenced_count = 0;  // those of them in `fenced`
  uint32_t queued_inject_bytes = 0;
  bool unflushed = false;  // packets that get no answer have left since the last flush
  bool flushing = false;
  TransmitQueue fenced;  // a fenced operation and all that came after it
};

struct SenderState {
  TransmitQueue queue;
  TransmitQueue awaiting_ack;
  TransmitQueue awaiting_adapter;
  TransmitQueue awaiting_matched;  // a match fence that has itself been received
  uint64_t confirmed = 0;          // messages marked `confirming` that are known to have arrived
  PoolId match_fence = 0;          // the source for which `matched` is still to come
};

struct InitiatorState {
  TransmitQueue queue;
  uint16_t unanswered = 0;  // RMA and atomic packets sent and not yet answered; at most wire::max_unanswered
  uint16_t large_transfers = 0;  // those of them that take long even if the target polls
  uint16_t queries = 0;          // those of them that ask about a key
  uint16_t pieces = 0;           // that the adapter has
  uint8_t under_way = 0;         // Ordering's bits for what has started since nothing was in flight
  bool refused = false;          // the adapter is dropping what was behind a dead key
};

struct TargetState {
  uint32_t transfers = 0;  // for its accesses to our regions
};

struct ReceiverState {
  // The segmented message that is arriving. With neither destination it is being discarded.
  struct Assembly {
    Receive* receive = nullptr;
    UnexpectedMessage* message = nullptr;
    uint32_t received_bytes = 0;
    uint32_t length = 0;  // 0 between messages
    uint8_t flags = 0;
  };

  uint32_t posted = 0;   // receives that name it and have not matched
  uint32_t matched = 0;  // receives whose message from it is still arriving
  Assembly assembly;
  size_t unexpected = 0;      // its messages that wait for a receive
  size_t before_fence = 0;    // those of them that its match fence waits for
  uint64_t fence_source = 0;  // which names that fence
  uint16_t fences = 0;
};

struct ScheduleState {
  Peer* peer = nullptr;
  bool blocked = false;  // which of two lists `pending` is in
  ListHook pending;
  ListHook watched;
  ListHook waiting;
};

struct WakerState {
  struct Wait {
    uint64_t due_ns = 0;  // 0 while there is no such wait
    uint8_t doublings = 0;
  };

  Wait poll;
  Wait transfer;
  uint8_t transfer_doublings = 0;  // with which the next wait for a transfer begins
  bool answered = false;           // since the last scan
};

// Valid only during a survey.
struct SurveyState {
  const Request* oldest = nullptr;
};

// Made on first use: an address that is never used has none.
struct Peer {
  PeerPart<ConnectionState, class Connections> connection;
  PeerPart<OutboxState, class Outbox> outbox;
  PeerPart<FlowState, class FlowAccess> flow;
  PeerPart<TransmitState, class Transmits> transmits;
  PeerPart<ReceiverState, class Receiver> receiver;
  PeerPart<IdentityState, class PeerTable> identity{{.source = this, .first_context = this}};
  PeerPart<ScheduleState, class Scheduler> schedule;
  PeerPart<WakerState, class Waker> waker;
  PeerPart<SenderState, class Sender> sender;
  PeerPart<InitiatorState, class RmaInitiator> initiator;
  PeerPart<TargetState, class RmaTarget> target;
  PeerPart<TransferQueue, class Sources> copying;       // sources with bytes to send
  PeerPart<TransferQueue, class Sinks> deferred_sinks;  // sinks with reads that the link could not take yet
  PeerPart<IdleState, class IdlePeers> idle;
  PeerPart<SurveyState, class Census> survey;

  // Its number within a scalable endpoint, or 0.
  [[nodiscard]] uint16_t context() const noexcept {
    return identity->address.port - identity->first_context->identity->address.port;
  }
  // Whether anything is under way between the two.
  [[nodiscard]] bool has_traffic() const noexcept {
    return transmits->live != 0 || target->transfers != 0 || receiver->matched != 0 ||
           receiver->assembly.length != 0;
  }
  [[nodiscard]] bool is_awaited() const noexcept { return has_traffic() || receiver->posted != 0; }
  // Whether a request, a message or another peer points to it.
  [[nodiscard]] bool is_referenced() const noexcept {
    return is_awaited() || receiver->unexpected != 0 || identity->followers != 0;
  }
};

static_assert(sizeof(Peer) <= 720);

// A component whose requests end with a peer's connection.
class RequestHolder {
 public:
  // Those that have begun on the connection.
  virtual void fail_started(Peer& peer, Failure failure) noexcept = 0;
  // Those that another connection could have carried.
  virtual void fail_waiting(Peer& /*peer*/, Failure /*failure*/) noexcept {}

 protected:
  ~RequestHolder() = default;
};

}  // namespace pinion
