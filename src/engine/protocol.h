// The engine's implementation. Each group of methods is one file, named above it.
#pragma once

#include <rdma/fi_errno.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/containers/pool.h"
#include "base/containers/slab_heap.h"
#include "engine/alarm.h"
#include "engine/credit_ledger.h"
#include "engine/engine.h"
#include "engine/matcher.h"
#include "engine/peer.h"
#include "engine/requests.h"
#include "engine/wire.h"

namespace pinion {

class Protocol final : public Engine, private LinkListener, private CreditListener {
 public:
  Protocol(LinkSet links, const Settings& settings, const AddressTable& addresses, const RegionTable& regions,
           const Bindings& bindings);
  Protocol(const Protocol&) = delete;
  Protocol& operator=(const Protocol&) = delete;
  ~Protocol() override;

  bool progress() noexcept override;
  int wait_fd() override;
  bool prepare_sleep() noexcept override;

  ssize_t send(const SendOperation& operation) noexcept override;
  ssize_t receive(const ReceiveOperation& operation) noexcept override;
  ssize_t rma(const RmaOperation& operation) noexcept override;
  ssize_t atomic(const AtomicOperation& operation) noexcept override;
  bool cancel(void* context) noexcept override;
  ssize_t send_notice(fi_addr_t index, std::span<const std::byte> notice) noexcept override;

  void set_min_multi_receive(size_t bytes) noexcept override { min_multi_receive_ = bytes; }
  void address_inserted(fi_addr_t index) noexcept override;
  void address_removed(fi_addr_t index) noexcept override;
  void region_closing(const Region& region) noexcept override;

  [[nodiscard]] std::vector<CensusEntry> census() const override;
  [[nodiscard]] const EndpointStats& stats() const noexcept override;

  // posting.h: send and receive, for a caller that wants them inlined.
  inline ssize_t start(const SendOperation& operation) noexcept;
  inline ssize_t start(const ReceiveOperation& operation) noexcept;

 private:
  using Bytes = wire::Bytes;

  // Why a request failed. The text is for fi_cq_strerror, which adds the peer's name.
  struct Failure {
    int error = 0;
    std::string_view reason;
  };

  // protocol.cc: polling, timers and sleep.
  void attend(Peer& peer) noexcept;
  void block(Peer& peer) noexcept;
  void serve_peers() noexcept;
  void retry_blocked(bool room_may_have_come) noexcept;
  void serve_now() noexcept;
  [[nodiscard]] bool serve(Peer& peer) noexcept;
  void check_clock() noexcept;
  void tick(uint64_t elapsed_ns) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept;
  void start_watching(Peer& peer) noexcept;

  // peers.cc: the table of peers.
  Peer* resolve(fi_addr_t index, int& error) noexcept;
  Peer& find_or_add_peer(const Address& address);
  void bind_index(Peer& peer, fi_addr_t index);
  void dispose_if_unused(Peer& peer) noexcept;
  static std::string describe(const Peer& peer);

  // connections.cc: the life of a connection.
  int connect(Peer& peer, size_t first_link = 0) noexcept;
  void on_opened(Channel& channel) noexcept override;
  void on_closed(Channel& channel, int error, std::string_view reason) noexcept override;
  void condemn(Peer& peer, int error, const char* reason) noexcept;
  void close_connection(Peer& peer) noexcept;
  void end_connection(Peer& peer, Failure failure) noexcept;
  void fail_started_requests(Peer& peer, Failure failure) noexcept;
  void fail_waiting_requests(Peer& peer, Failure failure) noexcept;
  void report_loss(const Peer& peer, Failure failure, bool mattered) const noexcept;
  [[nodiscard]] bool may_part(const Peer& peer) const noexcept;
  void retire_if_idle(Peer& peer) noexcept;
  bool say_goodbye(Peer& peer) noexcept;
  void take_leave() noexcept;
  bool on_notice(Peer& peer, const wire::Prefix& header, Bytes payload) noexcept;
  bool on_retire(Peer& peer, const wire::Prefix& header) noexcept;
  bool on_keep(Peer& peer, const wire::Prefix& header) noexcept;
  bool on_goodbye(Peer& peer, const wire::Amount& header) noexcept;

  // packets.cc: packets in and out. A handler returns false for a packet that breaks the protocol.
  bool dispatch(Peer& peer, wire::Kind kind, Bytes packet) noexcept;
  template <class Header>
  bool handle(bool (Protocol::*handler)(Peer&, const Header&, Bytes) noexcept, Peer& peer,
              Bytes packet) noexcept;
  template <class Header>
  bool handle(bool (Protocol::*handler)(Peer&, const Header&) noexcept, Peer& peer, Bytes packet) noexcept;
  void add_to_backlog(Peer& peer, Bytes header, Bytes payload) noexcept;
  [[nodiscard]] static bool flush_backlog(Peer& peer) noexcept;

  // flow_control.cc: credit and acknowledgements.
  bool take_acks(Peer& peer, size_t count) noexcept;
  void on_confirmed(Channel& channel, uint32_t packets) noexcept override;
  void take_confirms(Peer& peer, uint64_t count) noexcept;
  void acknowledge(Peer& peer, uint8_t flags) noexcept;
  void ask_for_credit(Peer& peer, size_t cost) noexcept;
  [[nodiscard]] static bool flush_credit(Peer& peer) noexcept;
  void credit_due(CreditAccount& account) noexcept override;
  void recall_credit(CreditAccount& account) noexcept override;
  void report_stall(CreditAccount& account) noexcept override;
  bool on_credit_request(Peer& peer, const wire::Amount& header) noexcept;
  bool on_credit_recall(Peer& peer, const wire::Prefix& header) noexcept;
  bool on_credit_returned(Peer& peer, const wire::Amount& header) noexcept;

  // submission.cc: what sends, RMA and atomics share, from acceptance to completion.
  Peer* admit(fi_addr_t index, uint64_t flags, int& error) noexcept;
  bool keep_copy(Operation& operation) noexcept;
  ssize_t submit(Operation& operation) noexcept;
  [[nodiscard]] Operation* find_operation(uint64_t token) const noexcept;
  static void enqueue(Operation& operation) noexcept;
  static void lift_fence(Peer& peer) noexcept;
  [[nodiscard]] bool pump_one_sided(Peer& peer) noexcept;
  void finish(Operation& operation, Failure failure) noexcept;
  void release(Operation& operation) noexcept;
  static void report_error(CompletionQueue* queue, const Completion& completion, const Peer* peer,
                           Failure failure, size_t overflow_bytes = 0) noexcept;
  static Failure failure_of(wire::Outcome outcome) noexcept;

  // posting.h
  inline ssize_t receive_from(const ReceiveOperation& operation, Peer* peer) noexcept;
  inline Receive* new_receive(const ReceiveOperation& operation, Peer* peer) noexcept;
  inline bool park(Matcher& queue, const ReceiveOperation& operation, Peer* peer) noexcept;
  inline void post(Matcher& queue, Receive& receive) noexcept;
  inline void expect_from(Peer& peer) noexcept;
  inline void unpost(Matcher& queue, ParkedReceive& parked) noexcept;
  inline void report_success(uint64_t flags, const Completion& completion) const noexcept;
  inline void succeed(Receive& receive, const Completion& completion) noexcept;

  // send.cc: eager, segmented and announced messages.
  ssize_t queue_send(const SendOperation& operation) noexcept;
  [[nodiscard]] bool pump_sends(Peer& peer) noexcept;
  [[nodiscard]] bool send_segments(Send& send) noexcept;
  [[nodiscard]] bool announce(Send& send) noexcept;

  // receive.cc: posting receives, and messages that find one.
  void on_packet(Channel& channel, const std::byte* packet, size_t bytes) noexcept override;
  bool take_prefix(Peer& peer, const wire::Prefix& prefix) noexcept;
  bool on_other_packet(Peer& peer, Bytes packet) noexcept;
  bool on_eager(Peer& peer, const wire::Envelope& header, Bytes payload) noexcept;
  bool on_first_segment(Peer& peer, const wire::FirstSegment& header, Bytes payload) noexcept;
  bool on_segment(Peer& peer, const wire::Prefix& header, Bytes payload) noexcept;
  bool on_announce(Peer& peer, const wire::Announce& header) noexcept;
  ssize_t receive_unusually(const ReceiveOperation& operation) noexcept;
  [[nodiscard]] bool is_at_receive_limit() const noexcept {
    return receives_.counted() >= max_posted_receives;
  }
  [[nodiscard]] ssize_t refuse_receive() const noexcept {
    return is_at_receive_limit() ? -FI_EAGAIN : -FI_ENOMEM;
  }
  Receive* find_receive(Peer& peer, const MessageHead& head) noexcept;
  Receive* search_receives(Matcher& queue, Peer& peer, uint64_t tag) noexcept;
  Receive* claim(Receive* found, Peer& peer, const MessageHead& head) noexcept;
  void deliver(Receive* found, Peer& peer, const wire::Envelope& header, Bytes payload) noexcept;
  void unpost(Receive& receive) noexcept;
  static void unpost(Matcher& queue, Receive& receive) noexcept;
  static void bind(Receive& receive, Peer& peer, const MessageHead& head) noexcept;
  static void place(Receive& receive, size_t offset, Bytes bytes) noexcept;
  void report_failure(const Completion& completion, const Peer* peer, Failure failure,
                      size_t overflow_bytes = 0) const noexcept;
  void finish_unusually(Receive& receive, Completion completion, Failure failure) noexcept;
  void finish(Receive& receive, Failure failure) noexcept;
  void fail(Receive& receive, const Completion& completion, Failure failure,
            size_t overflow_bytes = 0) noexcept;
  void withdraw(Receive& receive, Failure failure) noexcept;
  void withdraw(Matcher& queue, ParkedReceive& parked, Failure failure) noexcept;
  void revive_for_receive(Peer& peer) noexcept;

  // parking.cc: receives of a deep queue, to and from their compact form.
  void park_queued(Matcher& queue) noexcept;
  Receive* unpark(Matcher& queue, ParkedReceive& parked, Peer& sender) noexcept;

  // unexpected.cc: messages that came first; peek, claim and discard.
  Arrival* store(Peer& peer, const MessageHead& head, size_t stored_bytes, Arrival::Form form) noexcept;
  void take_waiting(Arrival& arrival, Receive& receive) noexcept;
  void take(Arrival& arrival, Receive& receive) noexcept;
  void discard(Arrival& arrival) noexcept;
  void release(Arrival& arrival) noexcept;
  ssize_t peek(const ReceiveOperation& operation, const Peer* peer) noexcept;
  ssize_t receive_claimed(const ReceiveOperation& operation) noexcept;
  void report_peek(const ReceiveOperation& operation, Arrival& arrival) const noexcept;

  // multi_receive.cc
  ssize_t post_multi_receive(const ReceiveOperation& operation, Peer* peer) noexcept;
  Receive* carve(Receive& whole, size_t message_bytes) noexcept;
  void release_if_spent(Receive& whole) noexcept;

  // source.cc: the end of a bulk transfer that has the bytes.
  Source* new_source(Peer& peer, const Buffers& buffers, size_t length) noexcept;
  Source* open_stream(Operation& owner, bool with_key, wire::Stream& stream) noexcept;
  bool expose_next(Source& source, Source::Lane& lane, bool speculative, wire::Window& window) noexcept;
  void offer_chunks(Source& source) noexcept;
  void start_copying(Source& source) noexcept;
  [[nodiscard]] bool copy_chunks(Source& source) noexcept;
  [[nodiscard]] bool pump_transfers(Peer& peer) noexcept;
  bool on_pull(Peer& peer, const wire::Pull& header) noexcept;
  bool on_release(Peer& peer, const wire::Release& header) noexcept;
  bool on_done(Peer& peer, const wire::Status& header) noexcept;
  void finish(Source& source, Failure failure) noexcept;
  void drop(Source& source) noexcept;

  // sink.cc: the end of a bulk transfer that wants them.
  Sink* new_sink(Peer& peer, const Buffers& buffers, size_t length) noexcept;
  void receive_stream(Receive& receive, const wire::Stream& stream) noexcept;
  void pull_stream(Sink& sink, const wire::Stream& stream, bool copy) noexcept;
  [[nodiscard]] bool start_reads(Sink& sink) noexcept;
  void ask_for_copy(Sink& sink, size_t offset) noexcept;
  void advance(Sink& sink) noexcept;
  void on_transfer(Channel& channel, uint64_t token, int error) noexcept override;
  bool on_offer(Peer& peer, const wire::Offer& header) noexcept;
  bool on_data(Peer& peer, const wire::Data& header, Bytes payload) noexcept;
  bool on_abort(Peer& peer, const wire::Status& header) noexcept;
  void finish(Sink& sink, Failure failure) noexcept;
  [[nodiscard]] const Pin* pin_of(uint64_t descriptor) const noexcept;
  [[nodiscard]] const Pin* pin_for(const Transfer& transfer) const noexcept;

  // rma_initiator.cc
  [[nodiscard]] bool start_rma(Rma& rma) noexcept;
  [[nodiscard]] bool start_direct(Rma& rma) noexcept;
  [[nodiscard]] bool start_packet_write(Rma& rma) noexcept;
  [[nodiscard]] bool start_packet_read(Rma& rma) noexcept;
  void direct_transfer_ended(Rma& rma, int error) noexcept;
  void finish_direct(Rma& rma) noexcept;
  bool on_write_reply(Peer& peer, const wire::Status& header) noexcept;
  void take_answer(Peer& peer) noexcept;

  // rma_target.cc
  [[nodiscard]] const Region* authorise(const wire::Window& window, Access access) const noexcept;
  bool on_write(Peer& peer, const wire::Write& header, Bytes payload) noexcept;
  bool on_write_announce(Peer& peer, const wire::WriteAnnounce& header) noexcept;
  bool on_read(Peer& peer, const wire::Access& header) noexcept;
  bool on_accessed(Peer& peer, const wire::Accessed& header) noexcept;
  void count_remote_read() const noexcept;
  void report_write(const Peer& peer, const Region* region, uint8_t wire_flags, const wire::Window& window,
                    uint64_t data) const noexcept;
  void report_remote_data(const Peer& peer, uint64_t flags, const wire::Window& window,
                          uint64_t data) const noexcept;

  // atomics.cc
  [[nodiscard]] bool start_atomic(Atomic& atomic) noexcept;
  bool on_atomic(Peer& peer, const wire::Atomic& header, Bytes payload) noexcept;
  bool on_atomic_reply(Peer& peer, const wire::Status& header, Bytes results) noexcept;

  // census.cc
  [[nodiscard]] WaitReason waiting_for(const Request& request) const noexcept;
  [[nodiscard]] bool is_orphaned(const Request& request) const noexcept;
  template <class Visit>
  void for_each_request(Visit visit) const;
  void publish_totals() const noexcept;
  void publish_peers() noexcept;
  void report_leaks() const noexcept;

  template <class Self, class Visit>
  static void for_each_pool(Self& self, Visit visit) {
    visit(self.receives_);
    visit(self.sends_);
    visit(self.writes_);
    visit(self.reads_);
    visit(self.atomics_);
    visit(self.sources_);
    visit(self.sinks_);
  }

  Peer* known_peer(fi_addr_t index) const noexcept {
    return index < by_index_.size() ? by_index_[index] : nullptr;
  }
  // A branch, so that work on the matcher need not wait for a packet's flags to load.
  Matcher& matcher(bool tagged) noexcept {
    return __builtin_expect_with_probability(tagged, true, 0.999) != 0 ? matchers_[1] : matchers_[0];
  }

  void watch(Peer& peer) noexcept {
    if (!peer.watched.is_linked()) [[unlikely]]
      start_watching(peer);
  }

  template <class T>
  [[gnu::always_inline]] T* new_request(Pool<T>& pool, RequestKind kind, RequestState state, Peer* peer,
                                        size_t length) noexcept {
    T* request = pool.acquire();
    if (request == nullptr) [[unlikely]]
      return nullptr;
    request->peer = peer;
    request->length = length;
    request->born_ns = now_ns_;
    request->kind = kind;
    enter(*request, state);
    return request;
  }

  // `posted` is one of the structures of operations.h.
  template <class T, class Arguments>
  T* new_operation(Pool<T>& pool, RequestKind kind, Peer& peer, const Arguments& posted) noexcept {
    const bool fenced = !peer.fenced.empty() || ((posted.flags & FI_FENCE) != 0 && peer.operations != 0);
    T* operation =
        new_request(pool, kind, fenced ? RequestState::fenced : RequestState::queued, &peer, posted.length);
    if (operation == nullptr) [[unlikely]]
      return nullptr;
    operation->context = posted.context;
    operation->flags = posted.flags;
    operation->data = posted.data;
    ++peer.operations;
    return operation;
  }

  // A request that the peer names must be one that it takes part in. A stale name is no fault, since an
  // abort can cross the packet.
  template <class T>
  static T* find_request(const Pool<T>& pool, const Peer& peer, uint64_t id) noexcept {
    T* request = pool.find(id);
    return request != nullptr && request->peer == &peer ? request : nullptr;
  }

  // Writes a header, with the acks and credit that the peer is owed, and returns where the payload goes.
  template <class Header>
  [[gnu::always_inline]] static std::byte* put_header(Peer& peer, std::byte* packet,
                                                      const Header& header) noexcept {
    const auto credit =
        static_cast<uint32_t>(std::min<size_t>(peer.owed, std::numeric_limits<uint32_t>::max()));
    peer.owed -= credit;
    return wire::put_header(packet, header, std::exchange(peer.acks_owed, 0), credit);
  }

  // Sends a header and a range of `pieces`, if the channel has room.
  template <class Header>
  [[nodiscard, gnu::always_inline]] static bool try_send(Peer& peer, const Header& header,
                                                         std::span<const iovec> pieces = {},
                                                         size_t offset = 0, size_t bytes = 0,
                                                         CommitOptions options = {}) noexcept {
    std::byte* packet = peer.channel->room_for(sizeof header + bytes);
    if (packet == nullptr) [[unlikely]]
      return false;
    gather(pieces, offset, put_header(peer, packet, header), bytes);
    peer.channel->commit(sizeof header + bytes, options);
    return true;
  }

  // Sends now or from the backlog, in order with other control packets.
  template <class Header>
  void send_control(Peer& peer, const Header& header, Bytes payload = {}) noexcept {
    if (!peer.can_transmit()) return;
    const iovec piece{const_cast<std::byte*>(payload.data()), payload.size()};
    if (peer.backlog.empty() && try_send(peer, header, {&piece, 1}, 0, payload.size())) return;
    add_to_backlog(peer, std::as_bytes(std::span(&header, 1)), payload);
  }

  void send_status(Peer& peer, wire::Kind kind, uint64_t request, wire::Outcome outcome) noexcept {
    send_control(peer, wire::Status{{kind}, request, outcome});
  }

  // The links that need polling: the one to ourselves joins on first use.
  std::array<Link*, link_kind_count> polled_links_{};
  size_t polled_link_count_ = 0;
  unsigned polls_until_clock_ = 1;
  bool retries_are_owed_ = false;  // to blocked peers, before anyone sleeps
  bool active_since_tick_ = false;
  bool awaits_remote_node_ = false;
  bool leaving_ = false;
  uint64_t now_ns_;
  uint64_t last_tick_ns_;
  size_t ticks_until_survey_ = 0;
  size_t min_multi_receive_ = 64;

  Bindings bindings_;
  const AddressTable& addresses_;
  const RegionTable& regions_;
  StatsSlot<EndpointStats> stats_;

  // Members are destroyed from the last: queues before the memory that their entries live in.
  SlabHeap heap_;
  Pool<Receive> receives_;
  Pool<Send> sends_;
  Pool<Rma> writes_;
  Pool<Rma> reads_;
  Pool<Atomic> atomics_;
  Pool<Source> sources_;
  Pool<Sink> sinks_;
  std::array<Matcher, 2> matchers_;
  std::unordered_map<void*, Arrival*> claims_;

  CreditLedger ledger_;
  std::unordered_map<Address, Peer, AddressHash> peers_;  // by identity
  std::vector<Peer*> by_index_;
  List<Peer, &Peer::attention> attention_;  // peers with something new to send
  List<Peer, &Peer::attention> blocked_;    // peers whose channel had no room
  List<Peer, &Peer::watched> watched_;      // peers that had requests or unmatched messages at the last tick

  Alarm alarm_;
  std::vector<std::unique_ptr<Link>> links_;
};

}  // namespace pinion
