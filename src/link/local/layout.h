// What two processes of one node share. The peer can write all of it at any time, so every value is read
// once and checked before use. Changing anything here changes wire_version.
#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace pinion::local {

inline constexpr size_t line_bytes = 64;
inline constexpr uint32_t ring_lines = 184;
inline constexpr uint32_t max_packet_bytes = 8192 + 64;
inline constexpr uint32_t pool_blocks = 128;
inline constexpr uint32_t max_exposures = 16384;
inline constexpr uint32_t max_connections = 16384;

// The first word of every entry in a ring, which starts on a line of its own.
struct alignas(8) EntryHeader {
  static constexpr uint16_t in_ring = 0xffff;  // the packet follows this header
  static constexpr uint16_t wrap = 0xfffe;     // no packet: the next entry is at the start of the ring

  uint32_t stamp;  // stamp_at(the number of lines written before)
  uint16_t bytes;
  uint16_t place;  // a block of the sender's pool, or one of the above
};

// Never zero, which fresh memory holds.
constexpr uint32_t stamp_at(uint32_t position) noexcept { return (position << 1) | 1; }

constexpr uint32_t lines_for(size_t packet_bytes) noexcept {
  return static_cast<uint32_t>((sizeof(EntryHeader) + packet_bytes + line_bytes - 1) / line_bytes);
}

struct alignas(line_bytes) RingLine {
  std::atomic<EntryHeader> header;
  std::array<std::byte, line_bytes - sizeof(EntryHeader)> rest;
};

struct Ring {
  std::array<RingLine, ring_lines> lines;
  // The reader's position. The writer looks only when it runs out of room.
  alignas(2 * line_bytes) std::atomic<uint32_t> consumed;
};

enum class PushState : uint32_t { idle, offered, claimed, done, failed };

// The part of a read that the owner of the source is invited to copy.
struct alignas(line_bytes) PushJob {
  std::atomic<PushState> state;
  std::atomic<int32_t> thread;  // the pusher's, set before it claims
  std::atomic<uint64_t> key;
  std::atomic<uint64_t> source;
  // An iovec, which the pusher's system call reads in place: a zero length disarms a pusher that has stopped.
  std::atomic<uint64_t> target;
  std::atomic<uint64_t> length;
};

// What one side tells the other. Rarely written, so that the other can read it after every packet.
struct alignas(2 * line_bytes) Flags {
  std::atomic<uint32_t> polling;        // no need to ring the doorbell
  std::atomic<uint32_t> wants_room;     // ring the doorbell after consuming
  std::atomic<uint32_t> cannot_attach;  // this side may not read or write the other's memory
  std::atomic<uint32_t> closed;         // this side ended the connection, rather than dying
};

struct Side {
  Ring outgoing;
  Flags flags;
  std::array<PushJob, 2> jobs;  // of this side's reads: one being pushed and one on offer
};

// One for each connection, made by the side that dialled.
struct ConnectionMemory {
  Side dialler, acceptor;
};

// Tells an endpoint which of the connections that it does not poll have work.
struct Doorbell {
  alignas(line_bytes) std::atomic<uint64_t> summary;  // bit n covers the words whose index is n modulo 64
  std::atomic<uint64_t> sleep;                        // not 0: a sleep, by number, that nobody has ended yet
  alignas(line_bytes) std::array<std::atomic<uint64_t>, max_connections / 64> words;  // a bit for each slot
};

// How to ask for the attention of an endpoint that is not polling.
struct alignas(line_bytes) WakeBoard {
  std::atomic<uint64_t> socket_number;  // names its wake socket
  std::atomic<uint64_t> hearings;       // how often its control thread has read that socket
};

struct ExposureEntry {
  std::atomic<uint64_t> key;  // generation and index; 0 while unused
  std::atomic<uint64_t> address;
  std::atomic<uint64_t> length;
  std::atomic<uint64_t> reader;  // the doorbell slot of the one connection that may use it
};

struct alignas(line_bytes) Block {
  std::array<std::byte, max_packet_bytes> bytes;
};

// A packet in a block ends with a line, so that a payload of whole lines is aligned whatever its header.
constexpr size_t offset_in_block(size_t packet_bytes) noexcept { return -packet_bytes & (line_bytes - 8); }

// One for each endpoint, mapped by all its peers. Pages cost memory only once they are used.
struct EndpointMemory {
  Doorbell doorbell;
  WakeBoard wake_board;
  alignas(4096) std::array<ExposureEntry, max_exposures> exposures;
  std::array<Block, pool_blocks> pool;
};

static_assert(std::atomic<EntryHeader>::is_always_lock_free && sizeof(RingLine) == line_bytes);
static_assert(max_packet_bytes % line_bytes == 0);
static_assert(lines_for(max_packet_bytes) < ring_lines, "the ring must work when the pool is empty");
static_assert(offsetof(PushJob, length) - offsetof(PushJob, target) == offsetof(iovec, iov_len));
static_assert(sizeof(ConnectionMemory) <= 24 * 1024 && sizeof(Doorbell) + sizeof(WakeBoard) <= 4096);

}  // namespace pinion::local
