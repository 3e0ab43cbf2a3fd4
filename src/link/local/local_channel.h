// One peer on this node: packets through the connection's rings and the endpoint's pool, bulk data by attach.
#pragma once

#include <boost/container/static_vector.hpp>
#include <optional>
#include <string_view>

#include "base/containers/list.h"
#include "link/link.h"
#include "link/local/block_route.h"
#include "link/local/bulk_copy.h"
#include "link/local/connector.h"
#include "link/local/exposure_table.h"
#include "link/local/ring.h"
#include "link/local/wake_socket.h"

namespace pinion::local {

struct LocalEndpoint;

class LocalChannel final : public Channel {
 public:
  LocalChannel(LocalEndpoint& endpoint, const Address& peer) noexcept;
  ~LocalChannel();

  std::byte* reserve(size_t bytes) noexcept override;
  void commit(size_t bytes, CommitOptions options) noexcept override;
  bool expose(const void* address, size_t length, bool speculative, const Pin* hint,
              Exposure& exposure) noexcept override;
  void withdraw(const Exposure& exposure) noexcept override;
  ssize_t read(void* into, size_t length, RemoteBuffer from, const Pin* hint,
               uint64_t token) noexcept override;
  [[nodiscard]] bool is_exposed(RemoteBuffer from, size_t length) const noexcept override;
  void cancel_read(uint64_t token) noexcept override;
  void wake_peer() noexcept override;
  void close() noexcept override;
  void abort() noexcept override;

  void open(Connection& connection) noexcept;
  [[nodiscard]] Connection* connection() const noexcept { return connection_; }
  [[nodiscard]] bool is_open() const noexcept { return open_; }
  [[nodiscard]] bool is_closing() const noexcept { return closing_; }
  [[nodiscard]] bool has_failed() const noexcept { return failure_ != nullptr; }

  // What the peer has sent or offered. This and report() return whether anything happened.
  bool poll_peer() noexcept {
    if (!open_) return false;
    const bool received = reader_.has_entry();
    if (received) {
      receive();
    } else if (last_packet_ == LastPacket::sent) [[unlikely]] {
      begin_waiting();
    }
    return (exposures_ != 0 && push()) || received;
  }
  // Confirmations and finished reads. The channel stays in the busy list while it has more.
  bool report() noexcept;
  // Reports all that the peer left behind, unless we closed first, and then on_closed.
  void finish(int error, std::string_view reason) noexcept;
  // Ends all access to application memory and marks the connection closed, without calling upward.
  void stop() noexcept;

  [[nodiscard]] bool has_packets() const noexcept { return open_ && reader_.has_entry(); }
  [[nodiscard]] bool has_report() const noexcept;
  [[nodiscard]] bool awaits_push() const noexcept { return open_ && !bulk_->is_idle(); }
  void rescue_stalled_reads() noexcept;
  void set_polled(bool polled) noexcept;

  // Gives back the pool blocks that the peer has consumed.
  void collect_room() noexcept;
  [[nodiscard]] bool holds_blocks() const noexcept { return !lent_.empty(); }
  // Asks for the doorbell when the peer next consumes.
  void request_room() noexcept;
  [[nodiscard]] bool has_new_room() const noexcept { return open_ && writer_.reader_moved_from(refused_at_); }

  ListHook busy_hook, lender_hook, refused_hook;

  // The link's record of how it learns of this peer's packets.
  struct Polling {
    enum class Mode : uint8_t {
      doorbell,  // the peer rings
      polled,    // every poll looks at the ring, and the peer does not ring
      cooling,   // both, for one tick, since the peer may not have seen that it must ring again
    } mode = Mode::doorbell;
    bool active = false;  // a packet has come since the last tick
    uint32_t streak = 0;  // rings within `period`
    uint64_t period = 0;
  } polling;

 private:
  struct LentBlock {
    uint32_t position;  // of the ring entry that refers to it
    uint16_t block;
  };

  // Tells flags and replies from a stream, since the two prefetch differently.
  enum class LastPacket : uint8_t {
    received,  // the last packet was the peer's
    sent,      // it was ours
    waiting,   // and a poll since has found no answer
  };

  [[nodiscard]] std::byte* reserve_slowly(size_t bytes) noexcept;
  [[nodiscard]] std::byte* reserve_block(size_t bytes) noexcept;
  [[nodiscard]] std::byte* reserve_in_ring(size_t bytes) noexcept;
  void keep_line_at_hand() noexcept;
  void commit_slowly(size_t bytes, CommitOptions options) noexcept;
  void commit_block(size_t bytes) noexcept;
  void begin_waiting() noexcept;
  // Needs has_packets().
  void receive() noexcept;
  void receive_other() noexcept;
  bool push() noexcept;
  void notify_peer() noexcept;
  void ring_peer() noexcept;
  void fail(const char* reason) noexcept;
  void become_busy() noexcept;

  LocalEndpoint& endpoint_;
  Flags* peer_flags_ = nullptr;
  bool open_ = false;
  bool closing_ = false;
  bool behind_ = false;  // the last batch was full, so the writer is well ahead
  LastPacket last_packet_ = LastPacket::received;
  uint16_t last_lines_ = 1;  // of the last entry that we wrote; the next is probably as long
  uint16_t reserved_place_ = EntryHeader::in_ring;  // or the pool block that reserve() gave out
  uint32_t exposures_ = 0;                          // made and not yet withdrawn
  uint32_t unconfirmed_ = 0;                        // packets that on_confirmed has yet to count
  uint32_t refused_at_ = 0;                         // the peer's position at the last refused reserve
  RingReader reader_;
  RingWriter writer_;
  RouteChoice routes_;
  uint64_t trial_began_ns_ = 0;
  Connection* connection_ = nullptr;
  const char* failure_ = nullptr;
  // A quarter of the pool at most, so that it takes several stopped peers to slow the others.
  boost::container::static_vector<LentBlock, pool_blocks / 4> lent_;
  std::optional<BulkReader> bulk_;
  std::optional<uint64_t> wake_asked_at_;
};

// What the channels of one link share.
struct LocalEndpoint {
  LocalEndpoint(FileDescriptor socket, const Address& name, FileDescriptor memory_fd);
  // For work that arises on one thread while another sleeps.
  void wake_sleeper() noexcept;
  // While an answer is awaited: takes the next free blocks out of their last readers' caches, as many bytes
  // as have just been written, so that the next message need not wait for that.
  void prepare_blocks() noexcept;

  Mapped<EndpointMemory> memory;
  LinkListener* listener = nullptr;
  List<LocalChannel, &LocalChannel::busy_hook> busy;        // have something to report, now or soon
  List<LocalChannel, &LocalChannel::lender_hook> lenders;   // hold blocks of the pool
  List<LocalChannel, &LocalChannel::refused_hook> refused;  // had no room at their last reserve
  boost::container::static_vector<uint16_t, pool_blocks> free_blocks;
  size_t written_bytes = 0;  // to blocks, since prepare_blocks
  ExposureTable exposures;
  Connector connector;
  WakeSocket wake_socket{memory->wake_board};
};

}  // namespace pinion::local
