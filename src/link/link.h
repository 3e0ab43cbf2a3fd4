// The seam between the protocol and a transport: ordered packets to one peer, and bulk access with opaque
// keys. All calls on a link and its channels are serialised by the caller. Apart from on_wake_request, a link
// calls upward only from inside poll(), and its listener may call any Channel method or connect() from there.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/address.h"
#include "base/prefetch.h"
#include "observe/stats.h"

namespace pinion {

class Pin;

// Covers the links' handshakes and the protocol's packets alike.
inline constexpr uint16_t wire_version = 2;
// The feature bits that both handshakes offer. None is defined yet; a peer's unknown bits are ignored.
inline constexpr uint16_t offered_features = 0;
// Of one scalable endpoint. Each has links of its own, on the port after that of the context before.
inline constexpr uint16_t max_contexts = 1024;
// Every channel carries packets of at least this size, whatever the memlock limit.
inline constexpr uint32_t min_packet_bytes = 1024 + 64;

// Valid from on_opened on.
struct ChannelLimits {
  uint32_t packet_bytes = min_packet_bytes;  // the largest packet that the peer accepts
  uint32_t eager_bytes = 1024;               // payloads up to this go in one packet
  uint32_t segment_bytes = 1024;             // the payload of each packet of a longer message
  uint32_t rendezvous_bytes = 16384;         // messages above this go by rendezvous; at most 128 KiB
  bool commit_reaches_peer = false;          // a committed packet no longer depends on this side
  bool direct_rma = false;                   // rma_read and rma_write work
  bool shares_gpus = false;                  // the peer is on this node, and is_exposed works
  bool needs_probes = false;                 // the peer's node can die silently, so waiting calls probe()
  bool wakes_sleepers = true;                // a packet committed here makes its receiver's wait_fd readable
  bool peer_counts_rma = false;              // the peer wants a notice of every direct RMA operation
  uint16_t features = 0;                     // the feature bits that both sides offered in the handshake
};

struct CommitOptions {
  bool more = false;     // another packet follows: the link may hold this one until then or the next poll
  bool confirm = false;  // count it in on_confirmed once it has reached the peer's node
};

// The most rails that share one transfer.
inline constexpr size_t max_stripes = 4;
// More of an exposure's key, for a link with several rails.
using RailKeys = std::array<uint32_t, max_stripes>;

// A prefix of a buffer that the peer may read.
struct Exposure {
  size_t length = 0;
  uint64_t key = 0;
  uint64_t handle = 0;  // the link's own
  RailKeys rail_keys{};
};

struct RemoteBuffer {
  uint64_t address;
  uint64_t key;
  RailKeys rail_keys{};
};

// The channels that a link would rather be without.
struct Surplus {
  size_t channels = 0;
  bool is_urgent = false;  // a connection has just been refused for want of them
};

// One connection. The link owns it, and frees it when on_closed returns.
class Channel {
 public:
  // Room for one packet, aligned to 8 bytes. Null before on_opened, once closing, or when there is no room
  // now: the caller tries again after a poll. Nothing else is called between reserve and commit.
  [[nodiscard]] virtual std::byte* reserve(size_t bytes) noexcept = 0;
  // The same, without a call if the link has room at hand.
  [[nodiscard]] std::byte* room_for(size_t bytes) noexcept {
    if (bytes == 0 || bytes > at_hand_.size()) return reserve(bytes);
    // A store would ask for the line only once everything before it had retired.
    prefetch_to_write(at_hand_.data());
    return at_hand_.data();
  }
  // Sends the reserved packet, whose size is the one given to reserve. A failure shows as on_closed.
  virtual void commit(size_t bytes, CommitOptions options) noexcept = 0;

  // Lets the peer read some prefix of the range. A `speculative` exposure may wait long for its reader, and
  // is made only if that is cheap. False means that the bytes must be offered later, or copied.
  // `hint`, here and below, is null or the application's own registration, to use where it fits.
  // One of device memory covers the whole range, which then is never copied, nor pinned in another way.
  [[nodiscard]] virtual bool expose(const void* address, size_t length, bool speculative, const Pin* hint,
                                    Exposure& exposure) noexcept = 0;
  // Each exposure is withdrawn once, at the latest inside on_closed. On a link without direct RMA, a read
  // that the peer has not finished by then fails.
  virtual void withdraw(const Exposure& exposure) noexcept = 0;
  // Starts to read a prefix of what the peer exposed. Returns the bytes taken, for which on_transfer follows;
  // -FI_EAGAIN to be tried again after a poll; or another error if the bytes must be copied instead.
  [[nodiscard]] virtual ssize_t read(void* into, size_t length, RemoteBuffer from, const Pin* hint,
                                     uint64_t token) noexcept = 0;
  // For bytes that the caller copies itself: whether the peer still exposes them. An answer counts for a copy
  // only if it is given after the copy.
  [[nodiscard]] virtual bool is_exposed(RemoteBuffer /*from*/, size_t /*length*/) const noexcept {
    return false;
  }
  // Without direct RMA only: on return, reads with this token place no more bytes and report nothing.
  virtual void cancel_read(uint64_t /*token*/) noexcept {}

  // Application RMA, with the adapter's rkey as key. Starts a prefix of at most four local pieces, through
  // the link's own buffers if they cannot be pinned. Returns the bytes taken, for which on_transfer follows
  // once they are visible at their destination; -FI_EAGAIN; or an error. Transfers execute in order. A bad
  // key gives FI_EACCES, those behind it FI_ECANCELED, and no new one starts until all have been reported.
  // -FI_ENETDOWN says that the adapter has no way to the region for now, and packets do.
  // With `whole`, a write that cannot be one work request gives -FI_EMSGSIZE. A write of up to 1024 bytes
  // is copied before the call returns.
  [[nodiscard]] virtual ssize_t rma_write(std::span<const iovec> /*from*/, RemoteBuffer /*to*/,
                                          bool /*whole*/, const Pin* /*hint*/, uint64_t /*token*/) noexcept {
    return -ENOSYS;
  }
  [[nodiscard]] virtual ssize_t rma_read(std::span<const iovec> /*into*/, RemoteBuffer /*from*/,
                                         const Pin* /*hint*/, uint64_t /*token*/) noexcept {
    return -ENOSYS;
  }

  // The peer seems to be computing: makes its link call on_wake_request. It may cost a system call, and a
  // request may occasionally be lost.
  virtual void wake_peer() noexcept {}
  // Called at each tick while something waits on this peer: close the channel if its node has died.
  virtual void probe() noexcept {}
  // On a link that can have a surplus: it changes with each packet and transfer.
  [[nodiscard]] virtual uint32_t activity() const noexcept { return 0; }
  // Whether both sides could expect to reach each other again if it were closed.
  [[nodiscard]] virtual bool is_replaceable() const noexcept { return true; }
  // Whether some committed packet would be lost if this process ended now.
  [[nodiscard]] virtual bool has_unsent() const noexcept { return false; }
  // Ends the connection once committed packets have left. Nothing more is reported but on_closed.
  virtual void close() noexcept = 0;
  // Like close(), but on return nobody reads or writes application memory through this channel any more: our
  // own transfers have stopped, and the peer's unfinished reads of our exposures fail. Committed packets get
  // a short time to leave. It may follow close(), and does not call upward: on_closed follows from a poll.
  virtual void abort() noexcept { close(); }

  LinkKind kind;
  Address peer_address;       // as dialled, or the peer's own name if it dialled us
  uint16_t peer_context = 0;  // what the peer gave to set_context; valid from on_opened on
  ChannelLimits limits;
  bool wants_nontemporal = false;  // the reserved packet's payload is best written by copy_nontemporal
  bool ends_in_farewell = false;   // set by the listener: closing need not wait long for its last packet
  bool peer_has_left = false;      // likewise: it takes no more packets, so closing waits for none
  void* owner = nullptr;           // the listener's own

 protected:
  Channel(LinkKind link_kind, const Address& peer) noexcept : kind(link_kind), peer_address(peer) {}
  ~Channel() = default;

  std::span<std::byte> at_hand_;  // empty, or what reserve would give for any packet that fits it
};

class LinkListener {
 public:
  // The channel can carry packets. It came from connect(), or the peer dialled and `owner` is null. A link
  // keeps one channel for each Address::identity(): crossed connects open the channel that connect()
  // returned, and a peer's earlier channel is closed before its next one opens.
  virtual void on_opened(Channel& channel) noexcept = 0;
  // `packet` is valid during the call only, and the peer may be able to change it meanwhile.
  virtual void on_packet(Channel& channel, const std::byte* packet, size_t bytes) noexcept = 0;
  virtual void on_confirmed(Channel& channel, uint32_t packets) noexcept = 0;
  // `error` is 0 or a positive FI_E code. FI_ENETDOWN says that the transfer was lost with a connection that
  // the channel has outlived. It may have happened in part or in whole, but lands no later than what is sent
  // next.
  virtual void on_transfer(Channel& channel, uint64_t token, int error) noexcept = 0;
  // The last call for every channel, after all packets that arrived. No application memory is touched any
  // more, and transfers not yet reported never will be. `error` is 0 after our own close(), FI_ECONNREFUSED
  // if nobody listens there, FI_ECONNRESET if the peer closed or died, or another positive FI_E code.
  // The listener does the logging.
  virtual void on_closed(Channel& channel, int error, std::string_view reason) noexcept = 0;
  // A peer has called wake_peer. This runs on the control thread, beside any other call, so it only signals.
  // It never runs after the link's destructor has returned.
  virtual void on_wake_request() noexcept {}

 protected:
  ~LinkListener() = default;
};

class Link {
 public:
  // Lets committed packets leave, within a deadline, then ends every channel without calling upward and
  // drops their exposures. Afterwards no application memory is touched.
  virtual ~Link() = default;

  [[nodiscard]] virtual LinkKind kind() const noexcept = 0;
  [[nodiscard]] virtual bool reaches_other_nodes() const noexcept { return false; }
  // If not, the link need not be polled before its first connect().
  [[nodiscard]] virtual bool accepts_connections() const noexcept { return true; }
  // Before start: sets peer_counts_rma at our peers, where direct RMA would otherwise go unseen.
  virtual void request_rma_notices() noexcept {}
  // Before start: says which context of a scalable endpoint this link serves. An ordinary endpoint is context
  // 0.
  virtual void set_context(uint16_t /*context*/) noexcept {}
  // Before start: the IP traffic class of what this link sends, in place of its domain's.
  virtual void set_tos(uint8_t /*tos*/) noexcept {}
  // Before start: where a link with rails counts for each. They outlive it.
  virtual void count_rails_in(std::span<RailStats, max_rails> /*stats*/) noexcept {}
  // Begins to accept connections. Both arguments outlive the link. Throws Error.
  virtual void start(LinkListener& listener, TrafficStats& stats) = 0;
  // Null if this link cannot reach the address at all. Otherwise on_opened or on_closed follows. Never
  // called while the listener holds a channel to that peer. Throws bad_alloc.
  [[nodiscard]] virtual Channel* connect(const Address& address) = 0;
  // Returns whether anything happened. Its cost does not grow with idle peers.
  virtual bool poll() noexcept = 0;
  // Sends every packet that CommitOptions::more has held back, without calling upward.
  virtual void flush() noexcept {}
  // Whether the death of this process would lose packets that it has committed.
  [[nodiscard]] virtual bool has_unsent() const noexcept { return false; }
  [[nodiscard]] virtual Surplus surplus() const noexcept { return {}; }
  // Runs deadlines and retries; what they decide is reported by the next poll. Called about ten times a
  // second while the endpoint is polled, and during sleep while needs_tick().
  virtual void tick(uint64_t /*now_ns*/) noexcept {}
  [[nodiscard]] virtual bool needs_tick() const noexcept { return false; }

  // Becomes readable, after prepare_sleep, on anything that poll would report and when a refused reserve or
  // transfer may succeed. Only prepare_sleep makes it unreadable again, as another thread may poll
  // while one sleeps. -1 if nothing can happen from outside.
  [[nodiscard]] virtual int wait_fd() { return -1; }
  // False if poll has work already.
  [[nodiscard]] virtual bool prepare_sleep() noexcept = 0;
  // A sleep has ended. It is only a hint, and another thread may still be asleep.
  virtual void end_sleep() noexcept {}
};

}  // namespace pinion
