// Sending, receiving and closing on one local connection.
#include "link/local/local_channel.h"

#include <sys/socket.h>

#include "base/nontemporal.h"
#include "base/os/cancel_state.h"
#include "base/os/system.h"
#include "link/local/doorbell.h"
#include "link/local/fence.h"

namespace pinion::local {
namespace {

constexpr size_t max_one_line_bytes = sizeof(RingLine::rest);
// Longer packets go through the pool, where more of them can be in flight.
constexpr size_t max_ring_packet_bytes = min_packet_bytes;
// A peer that never stops sending must not keep poll from returning.
constexpr uint32_t max_batch = 32;
// How far ahead a stream prefetches: far enough that a reader who keeps up is not yet polling that line.
constexpr uint32_t stream_lead_lines = 4;

// As many as a message below the rendezvous takes.
constexpr size_t most_prepared_blocks = 4;
// Without cross-memory attach a rendezvous copies too, and only adds a round trip.
constexpr uint32_t most_segmented_bytes = 128 << 10;

// Between CPUs that share no cache, two copies can cost more than a rendezvous beyond 32 KiB.
constexpr ChannelLimits local_limits{.packet_bytes = max_packet_bytes,
                                     .eager_bytes = 8192,
                                     .segment_bytes = 8192,
                                     .rendezvous_bytes = 32768,
                                     .commit_reaches_peer = true,
                                     .shares_gpus = true};

// Stores ask for their lines a few at a time, and these all together.
void prepare_to_write(Block& block, size_t bytes) noexcept {
  for (size_t at = 0; at < bytes; at += line_bytes) prefetch_to_write(&block.bytes[at]);
}

// Until they have all left this CPU.
uint64_t time_of_stores(uint64_t began_ns) noexcept {
  full_fence();
  return precise_now_ns() - began_ns;
}

}  // namespace

LocalEndpoint::LocalEndpoint(FileDescriptor socket, const Address& name, FileDescriptor memory_fd)
    : memory(map_shared<EndpointMemory>(memory_fd)),
      exposures(*memory),
      connector(std::move(socket), name, std::move(memory_fd)) {
  for (uint16_t block = pool_blocks; block > 0; --block) free_blocks.push_back(block - 1);
}

void LocalEndpoint::wake_sleeper() noexcept {
  end_sleep(memory->doorbell, [this] {
    connector.wake();
    return true;
  });
}

void LocalEndpoint::prepare_blocks() noexcept {
  size_t left = std::min(std::exchange(written_bytes, 0), most_prepared_blocks * max_packet_bytes);
  for (auto next = free_blocks.rbegin(); left != 0 && next != free_blocks.rend(); ++next) {
    const size_t bytes = std::min<size_t>(left, max_packet_bytes);
    prepare_to_write(memory->pool[*next], bytes);
    left -= bytes;
  }
}

LocalChannel::LocalChannel(LocalEndpoint& endpoint, const Address& peer) noexcept
    : Channel(LinkKind::local, peer), endpoint_(endpoint) {
  limits = local_limits;
}

LocalChannel::~LocalChannel() {
  for (const LentBlock& lent : lent_) endpoint_.free_blocks.push_back(lent.block);
}

void LocalChannel::open(Connection& connection) noexcept {
  connection_ = &connection;
  peer_context = connection.peer_context;
  limits.features = connection.features;
  peer_flags_ = &connection.peer_side().flags;
  writer_ = RingWriter(connection.own_side().outgoing);
  reader_ = RingReader(connection.peer_side().outgoing, connection.peer_endpoint->pool);
  bulk_.emplace(connection);
  open_ = !closing_;
}

std::byte* LocalChannel::reserve(size_t bytes) noexcept {
  if (open_ && bytes <= max_ring_packet_bytes && writer_.fits(lines_for(bytes))) [[likely]] {
    return writer_.packet();
  }
  return reserve_slowly(bytes);
}

[[gnu::noinline]] std::byte* LocalChannel::reserve_slowly(size_t bytes) noexcept {
  at_hand_ = {};  // the ring may wrap
  if (!open_ || bytes > max_packet_bytes) return nullptr;
  std::byte* packet = bytes > max_ring_packet_bytes ? reserve_block(bytes) : nullptr;
  // The ring also serves when other peers hold the whole pool.
  if (packet == nullptr && (bytes <= max_ring_packet_bytes || lent_.empty())) packet = reserve_in_ring(bytes);
  if (packet != nullptr) return packet;
  refused_at_ = writer_.consumed();
  if (!refused_hook.is_linked()) {
    endpoint_.refused.push_back(*this);
    endpoint_.wake_sleeper();
  }
  return nullptr;
}

std::byte* LocalChannel::reserve_block(size_t bytes) noexcept {
  if (lent_.size() == lent_.capacity() || !writer_.fits(1)) collect_room();
  if (endpoint_.free_blocks.empty()) {
    for (auto next = endpoint_.lenders.begin(); next != endpoint_.lenders.end();) (next++)->collect_room();
  }
  if (!open_ || lent_.size() == lent_.capacity() || !writer_.fits(1) || endpoint_.free_blocks.empty()) {
    return nullptr;
  }
  reserved_place_ = endpoint_.free_blocks.back();
  Block& block = endpoint_.memory->pool[reserved_place_];
  if (bytes >= RouteChoice::min_bytes) {
    wants_nontemporal = routes_.route() == Route::memory;
    if (routes_.is_trial()) trial_began_ns_ = precise_now_ns();
  }
  prepare_to_write(block, wants_nontemporal ? 1 : bytes);
  return &block.bytes[offset_in_block(bytes)];
}

std::byte* LocalChannel::reserve_in_ring(size_t bytes) noexcept {
  const uint32_t lines = lines_for(bytes);
  if (!writer_.fits(lines)) collect_room();
  if (open_ && writer_.wrap_for(lines)) notify_peer();
  if (!open_ || !writer_.fits(lines)) return nullptr;
  return writer_.packet();
}

inline void LocalChannel::keep_line_at_hand() noexcept {
  at_hand_ = {writer_.packet(), writer_.fits(1) ? max_one_line_bytes : 0};
}

void LocalChannel::commit(size_t bytes, CommitOptions options) noexcept {
  if (bytes > max_one_line_bytes || options.confirm) [[unlikely]] {
    return commit_slowly(bytes, options);
  }
  writer_.publish(1, bytes, EntryHeader::in_ring);
  keep_line_at_hand();
  last_lines_ = 1;
  // Only in a stream: between a request and its reply, prefetching would take lines that the peer needs.
  if (std::exchange(last_packet_, LastPacket::sent) != LastPacket::received)
    writer_.prefetch_line(stream_lead_lines);
  notify_peer();
}

[[gnu::noinline]] void LocalChannel::commit_slowly(size_t bytes, CommitOptions options) noexcept {
  const uint32_t lines = lines_for(bytes);
  if (reserved_place_ == EntryHeader::in_ring) {
    writer_.publish(lines, bytes, EntryHeader::in_ring);
    last_lines_ = lines;
  } else {
    commit_block(bytes);
    last_lines_ = 1;
  }
  keep_line_at_hand();
  last_packet_ = LastPacket::sent;
  notify_peer();
  if (options.confirm) {
    ++unconfirmed_;
    become_busy();
  }
}

void LocalChannel::commit_block(size_t bytes) noexcept {
  const uint32_t position = writer_.position();
  const bool is_cached = !std::exchange(wants_nontemporal, false);
  if (!is_cached) fence_nontemporal();
  if (bytes >= RouteChoice::min_bytes)
    routes_.count(bytes, routes_.is_trial() ? time_of_stores(trial_began_ns_) : 0);
  // A prepared block would hide a part of its cost from a trial.
  if (is_cached && !routes_.is_trial()) endpoint_.written_bytes += bytes;
  writer_.publish(1, bytes, reserved_place_);
  endpoint_.free_blocks.pop_back();
  lent_.push_back({position, std::exchange(reserved_place_, EntryHeader::in_ring)});
  if (!lender_hook.is_linked()) endpoint_.lenders.push_back(*this);
}

void LocalChannel::collect_room() noexcept {
  if (!writer_.refresh_consumed()) return fail("it corrupted its position in the shared ring");
  auto unread = lent_.begin();
  for (; unread != lent_.end() && writer_.was_consumed(unread->position); ++unread) {
    endpoint_.free_blocks.push_back(unread->block);
  }
  lent_.erase(lent_.begin(), unread);
  if (lent_.empty()) lender_hook.unlink();
}

void LocalChannel::request_room() noexcept { connection_->own_side().flags.wants_room.store(1); }

// No fence separates the entry from this load. A peer that stops polling makes up for that by looking again
// a tick later.
inline void LocalChannel::notify_peer() noexcept {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (peer_flags_->polling.load(std::memory_order_relaxed) == 0) ring_peer();
}

[[gnu::noinline]] void LocalChannel::ring_peer() noexcept {
  Doorbell& doorbell = connection_->peer_endpoint->doorbell;
  ring_doorbell(doorbell, connection_->peer_slot);
  end_sleep(doorbell, [this] {
    const Uncancellable uncancellable;
    return send(connection_->socket.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
  });
}

void LocalChannel::set_polled(bool polled) noexcept {
  connection_->own_side().flags.polling.store(polled ? 1 : 0);
}

void LocalChannel::begin_waiting() noexcept {
  last_packet_ = LastPacket::waiting;
  writer_.prefetch_lines(1, last_lines_);  // not the first, which the peer is polling
  if (endpoint_.written_bytes != 0) endpoint_.prepare_blocks();
}

void LocalChannel::receive() noexcept {
  // If the application is waiting for a reply, that one packet is returned at once.
  const bool awaited = std::exchange(last_packet_, LastPacket::received) == LastPacket::waiting;
  const uint32_t batch = awaited && polling.mode == Polling::Mode::polled ? 1 : max_batch;
  uint32_t entries = 0;
  do {
    if (behind_) reader_.prefetch_line(stream_lead_lines);
    if (std::span<const std::byte> packet; reader_.take_one_line(packet)) [[likely]] {
      endpoint_.listener->on_packet(*this, packet.data(), packet.size());
    } else {
      receive_other();
    }
  } while (++entries < batch && has_packets());
  // Prefetches the lines for the next send. Any sooner, and the polling peer would fetch them back first.
  if (awaited && last_packet_ == LastPacket::received) writer_.prefetch_lines(0, last_lines_);
  reader_.release();
  polling.active = true;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (peer_flags_->wants_room.load(std::memory_order_relaxed) != 0) [[unlikely]] {
    peer_flags_->wants_room.store(0);
    ring_peer();
  }
  behind_ = entries == max_batch;
  if (entries == max_batch && polling.mode == Polling::Mode::doorbell) become_busy();
}

[[gnu::noinline]] void LocalChannel::receive_other() noexcept {
  std::span<const std::byte> packet;
  const RingReader::Found found = reader_.next(packet);
  if (found == RingReader::Found::garbage) fail("it wrote a malformed entry into the shared ring");
  if (found != RingReader::Found::packet) return;
  // The processor finds the rest of a long one by itself.
  for (size_t at = max_one_line_bytes; at < std::min(packet.size(), max_ring_packet_bytes); at += line_bytes)
    __builtin_prefetch(&packet[at]);
  endpoint_.listener->on_packet(*this, packet.data(), packet.size());
  // A whole batch may be all the blocks that the writer has, and it should not stand still meanwhile.
  if (packet.size() > max_ring_packet_bytes) reader_.release();
}

bool LocalChannel::expose(const void* address, size_t length, bool speculative, const Pin* /*hint*/,
                          Exposure& exposure) noexcept {
  const uint64_t key = open_ ? endpoint_.exposures.add(address, length, connection_->slot, speculative) : 0;
  if (key == 0) return false;
  ++exposures_;
  if (peer_flags_->cannot_attach.load(std::memory_order_relaxed) != 0)
    limits.rendezvous_bytes = most_segmented_bytes;
  exposure = {.length = length, .key = key, .handle = key};
  return true;
}

void LocalChannel::withdraw(const Exposure& exposure) noexcept {
  endpoint_.exposures.remove(exposure.handle);
  --exposures_;
}

bool LocalChannel::push() noexcept {
  if (!open_ || !push_offered(*connection_, *endpoint_.memory)) return false;
  notify_peer();
  return true;
}

ssize_t LocalChannel::read(void* into, size_t length, RemoteBuffer from, const Pin* /*hint*/,
                           uint64_t token) noexcept {
  if (!open_) return -FI_EAGAIN;
  const ssize_t taken = bulk_->start(into, length, from, token);
  if (taken >= 0) become_busy();
  return taken;
}

bool LocalChannel::is_exposed(RemoteBuffer from, size_t length) const noexcept {
  return open_ && local::is_exposed(*connection_->peer_endpoint, from, length, connection_->peer_slot);
}

void LocalChannel::cancel_read(uint64_t token) noexcept {
  if (bulk_) bulk_->cancel(token);
}

void LocalChannel::rescue_stalled_reads() noexcept {
  if (open_) bulk_->rescue_stalled();
}

bool LocalChannel::has_report() const noexcept {
  return closing_ || unconfirmed_ != 0 || has_packets() || (open_ && bulk_->has_result());
}

bool LocalChannel::report() noexcept {
  bool reported = false;
  if (open_ && unconfirmed_ != 0) {
    endpoint_.listener->on_confirmed(*this, std::exchange(unconfirmed_, 0));
    reported = true;
  }
  for (uint32_t count = 0; count < max_batch && open_; ++count) {
    const auto result = bulk_->take_result();
    if (!result) break;
    endpoint_.listener->on_transfer(*this, result->token, result->error);
    reported = true;
  }
  if (awaits_push() && !busy_hook.is_linked()) endpoint_.busy.push_back(*this);
  return reported;
}

void LocalChannel::wake_peer() noexcept {
  if (open_) endpoint_.wake_socket.request(connection_->peer_endpoint->wake_board, wake_asked_at_);
}

void LocalChannel::close() noexcept {
  if (closing_) return;
  open_ = false;
  closing_ = true;
  at_hand_ = {};
  become_busy();
}

// Committed packets are in the peer's memory already.
void LocalChannel::abort() noexcept {
  close();
  if (connection_ == nullptr) return;
  bulk_->cancel_all();
  connection_->own_side().flags.closed.store(1);
  if (exposures_ != 0) endpoint_.exposures.revoke(connection_->slot);
}

void LocalChannel::fail(const char* reason) noexcept {
  if (closing_) return;
  failure_ = reason;
  close();
}

void LocalChannel::become_busy() noexcept {
  if (!busy_hook.is_linked()) endpoint_.busy.push_back(*this);
  endpoint_.wake_sleeper();
}

void LocalChannel::stop() noexcept {
  open_ = false;
  closing_ = true;
  at_hand_ = {};
  busy_hook.unlink();
  refused_hook.unlink();
  if (connection_ == nullptr) return;
  bulk_->cancel_all();
  connection_->own_side().flags.closed.store(1);
}

void LocalChannel::finish(int error, std::string_view reason) noexcept {
  // The peer has gone, so the ring is all that it can have left.
  for (uint32_t entries = 0; entries < ring_lines && has_packets(); entries += max_batch) receive();
  report();
  if (closing_) {
    error = has_failed() ? FI_ECONNABORTED : 0;
    reason = has_failed() ? failure_ : "closed by this side";
  }
  stop();
  if (connection_ != nullptr) endpoint_.connector.hang_up(*connection_);
  endpoint_.listener->on_closed(*this, error, reason);
}

}  // namespace pinion::local
