// The protocol engine behind one port. It holds the components, routes each packet to one of them, polls the
// links, and offers the calls. docs/architecture.md has the map. All calls are serialised by the caller.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/os/system.h"
#include "core/progress_source.h"
#include "core/summons.h"
#include "engine/cancel/cancellations.h"
#include "engine/census.h"
#include "engine/connection/connections.h"
#include "engine/connection/idle_peers.h"
#include "engine/members.h"
#include "engine/peer/waker.h"
#include "engine/receive/receiver.h"
#include "engine/rma/rma_initiator.h"
#include "engine/rma/rma_target.h"
#include "engine/send/sender.h"
#include "link/open_links.h"

namespace pinion {

// Aligned, so that the endpoints of two threads share no cache line.
class alignas(64) Engine final : public ProgressSource, private LinkListener {
 public:
  // Starts the links. The tables outlive the engine. Throws Error.
  Engine(LinkSet links, const Settings& settings, const AddressTable& addresses, const RegionTable& regions,
         const Bindings& bindings);
  // Drops pending operations silently, and warns about any request that has leaked.
  ~Engine();

  // Each returns 0, and then completes exactly once, or a negative FI_E code. An FI_INJECT operation that
  // asks for no completion may never be polled for. If it cannot leave, it is queued for the helper thread
  // or, without one or past max_queued_inject_bytes, gives FI_EAGAIN.
  [[nodiscard]] inline ssize_t send(const Member& member, const SendOperation& operation) noexcept;
  [[nodiscard]] inline ssize_t receive(Inbox& inbox, const ReceiveOperation& operation) noexcept;
  [[nodiscard]] ssize_t rma(const Member& member, const RmaOperation& operation) noexcept;
  [[nodiscard]] ssize_t atomic(const Member& member, const AtomicOperation& operation) noexcept;
  // Sends whatever FI_MORE has held back.
  void end_batch() noexcept {
    if (in_batch_) [[unlikely]]
      flush_links();
  }
  // What those injects hold that were queued and have not ended.
  [[nodiscard]] size_t queued_inject_bytes() const noexcept { return transmits_.queued_inject_bytes(); }
  // The same, for a connected endpoint's own. Other endpoints share their peers, and so their queues.
  [[nodiscard]] size_t queued_inject_bytes(const Member& member) const noexcept {
    if (member.stats == &*stats_) return queued_inject_bytes();
    return member.peer != nullptr ? member.peer->transmits->queued_inject_bytes : 0;
  }
  // Cancels one operation, and returns whether there was one. A receive that has matched goes on.
  bool cancel(Member& member, void* context) noexcept;

  // The endpoint that the engine was made for, and where its messages go.
  [[nodiscard]] Member& member() noexcept { return members_.own(); }
  [[nodiscard]] Inbox& inbox() noexcept { return *members_.own().inbox; }
  // Further endpoints, as in Members. Both throw bad_alloc.
  [[nodiscard]] Member& add_transmitter(const Bindings& bindings) {
    return members_.add_transmitter(bindings);
  }
  [[nodiscard]] Member& add_connected(const Bindings& bindings, Inbox* shared) {
    return members_.add_connected(bindings, shared);
  }
  // Drops its operations and messages silently. It may poll. On return none of its buffers is touched.
  // The engine's own endpoint only loses its receives and bindings: its messages wait for the next report_to.
  void remove(Member& member) noexcept;

  // A shared receive context is an engine without links, which outlives those that share its receives. Call
  // this before the first poll.
  void share_receives_of(Engine& context) noexcept;
  // For such a context: the addresses that its receives name, and who hears of those that get no message.
  void use_addresses(const AddressTable& addresses) noexcept { peers_.use_addresses(addresses); }
  void report_to(const Bindings& bindings) noexcept { member().completions = Completions(bindings); }
  // A receive of that context may have taken one of our messages: sends what follows from that.
  void settle() noexcept { end_call(0); }

  // Makes this the one peer of a connected endpoint. Returns 0 or a positive FI_E code.
  [[nodiscard]] int attach(Member& member, const Address& address) noexcept;
  // That peer has FI_RMA_EVENT.
  static void send_rma_notices(Member& member) noexcept;
  // Ends the connection to it at once. On return the endpoint's operations, and each of its receives that had
  // not matched, have completed with FI_ECANCELED, and none of their buffers is touched any more.
  void shut_down(Member& member) noexcept;
  // Sends a few bytes to the peer's observer, ahead of any sends that are still queued. If the peer is no
  // endpoint's, the connection is then given up.
  [[nodiscard]] ssize_t send_notice(const Address& address, std::span<const std::byte> notice) noexcept;
  // Ends the connection of a peer that no endpoint wants.
  void hang_up(const Address& address) noexcept;

  // FI_ORDER bits, before an endpoint's first transmit. They hold for all that share the engine.
  void require_orders(uint64_t orders) noexcept { transmits_.require_orders(orders); }
  // Call after the address table has changed. A removed peer is freed once its traffic has ended.
  void address_inserted(fi_addr_t index) noexcept;
  void address_removed(fi_addr_t index) noexcept;
  // Call before the region leaves its table. On return, no byte of it is read or written any more.
  void region_closing(const Region& region) noexcept;

  bool progress() noexcept override;
  int wait_fd() override { return scheduler_.wait_fd(links_); }
  bool prepare_sleep() noexcept override;

  // `driver` is this engine, or what wraps it. Its polling does not count as the application's.
  bool progress_as_helper(ProgressSource& driver) noexcept;
  // Peers' writes with CQ data cost no credit, so only a helper that stops can hold them back.
  [[nodiscard]] bool has_many_unread() noexcept;
  // Nobody sleeps on wait_fd any more.
  void end_sleep() noexcept;
  // For a process that exits. Later polls send the queued injects, and touch no memory of the application's.
  void abandon_buffers() noexcept;
  // Whether they have all been handed to the adapter, or to the peer.
  [[nodiscard]] bool injects_have_left() noexcept;
  [[nodiscard]] Summons& summons() noexcept { return summons_; }

  // Every live request, or those of one endpoint. Throws bad_alloc.
  [[nodiscard]] std::vector<CensusEntry> census(const Member* member = nullptr) const {
    return census_.list(member);
  }
  [[nodiscard]] const EndpointStats& stats() const noexcept;
  [[nodiscard]] const EndpointStats& stats(const Member& member) const noexcept;

 private:
  using Phase = ConnectionState::Phase;
  // How long a closing endpoint waits for room for its last replies.
  static constexpr uint64_t goodbye_ns = second_ns;

  // engine.cc: the calls, serving peers and the timers.
  ssize_t queue_send(const Member& member, const SendOperation& operation) noexcept;
  template <class Operation>
  ssize_t try_transmit(const Member& member, const Operation& operation, bool after_poll) noexcept;
  template <class Operation>
  ssize_t transmit(const Member& member, const Operation& operation) noexcept;
  int admit(const Member& member, Peer& peer, uint64_t flags) noexcept;
  ssize_t receive_unusually(Inbox& inbox, const ReceiveOperation& operation) noexcept;
  ssize_t end_call(ssize_t result) noexcept;
  void note_batch(uint64_t flags) noexcept {
    if ((flags & FI_MORE) == 0) return end_batch();
    in_batch_ = true;
  }
  void flush_links() noexcept;
  bool serve_after_poll(bool links_moved) noexcept;
  void serve_scheduled() noexcept;
  void serve(Peer& peer) noexcept;
  void read_clock() noexcept;
  bool release_fenced(Peer& peer) noexcept;
  void tick(uint64_t elapsed_ns) noexcept;

  // sharing.cc
  template <class Done>
  void poll_until(uint64_t limit_ns, Done done) noexcept;
  static void silence(Member& member) noexcept;
  void drop_connection(Member& member) noexcept;
  void drop_transmits(Member& member) noexcept;
  void drop_receives() noexcept;

  // dispatch.cc: what the links report.
  void on_opened(Channel& channel) noexcept override { connections_.on_opened(channel); }
  void on_closed(Channel& channel, int error, std::string_view reason) noexcept override {
    connections_.on_closed(channel, error, reason);
  }
  void on_wake_request() noexcept override { summons_.for_peer(); }
  void on_packet(Channel& channel, const std::byte* packet, size_t bytes) noexcept override;
  void on_confirmed(Channel& channel, uint32_t packets) noexcept override;
  void on_transfer(Channel& channel, uint64_t token, int error) noexcept override;
  bool take_prefix(Peer& peer, const wire::Prefix& prefix) noexcept;
  bool dispatch(Peer& peer, wire::Bytes packet) noexcept;
  bool on_goodbye(Peer& peer, const wire::Amount& header) noexcept;

  bool in_batch_ = false;            // a link may be holding packets for FI_MORE
  bool awaits_remote_node_ = false;  // so the probes must go on during sleep
  bool closing_ = false;
  Attendance* helper_sees_ = nullptr;  // while the helper thread polls
  const uint64_t peer_timeout_ns_;

  // Each member uses only those above it. Links call upward, and are closed first.
  Summons summons_;
  StatsSlot<EndpointStats> stats_;
  std::vector<std::unique_ptr<Link>> links_;
  Scheduler scheduler_;
  Waker waker_;
  SlabHeap heap_;
  RequestPools pools_;
  Members members_;
  PeerTable peers_;
  Outbox outbox_;
  FlowControl flow_;
  Sources sources_;
  Sinks sinks_;
  Transmits transmits_;
  Sender sender_;
  RmaInitiator initiator_;
  RmaTarget target_;
  Receiver receiver_;
  Connections connections_;
  IdlePeers idle_peers_;
  Cancellations cancellations_;
  Census census_;
};

// In these two, the rare course gets a copy of the operation, so that the usual one can keep it in registers.

[[gnu::always_inline]] inline ssize_t Engine::send(const Member& member,
                                                   const SendOperation& operation) noexcept {
  Peer* peer = peers_.known(operation.peer);
  if (peer == nullptr) [[unlikely]]
    peer = member.peer;
  if (peer == nullptr || peer->connection->phase != Phase::open ||
      !sender_.try_send(*peer, operation, member.completions)) [[unlikely]] {
    return queue_send(member, SendOperation(operation));
  }
  note_batch(operation.flags);
  return 0;
}

[[gnu::always_inline]] inline ssize_t Engine::receive(Inbox& inbox,
                                                      const ReceiveOperation& operation) noexcept {
  Peer* peer = peers_.known(operation.peer);
  const bool usual = (operation.flags & (FI_PEEK | FI_CLAIM | FI_MULTI_RECV)) == 0 &&
                     (peer != nullptr ? !peer->connection->dead : operation.peer == FI_ADDR_UNSPEC);
  if (!usual) [[unlikely]]
    return receive_unusually(inbox, ReceiveOperation(operation));
  const Receiver::Posting posting = receiver_.post(inbox, operation, peer);
  if (posting == Receiver::Posting::waits) return 0;
  return end_call(posting == Receiver::Posting::matched ? 0 : Receiver::refusal(inbox));
}

}  // namespace pinion
