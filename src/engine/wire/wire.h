// The packets of docs/protocol.md. A change to any of them is a new wire_version.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

namespace pinion::wire {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

enum class Kind : uint8_t {
  eager = 1,        // Envelope, payload
  first_segment,    // FirstSegment, payload
  segment,          // Prefix, payload
  announce,         // Announce
  pull,             // Pull
  offer,            // Offer
  release,          // Release
  data,             // Data, payload
  done,             // Status, for a source
  abort,            // Status, for a sink
  write,            // Write, payload
  write_reply,      // Status, for a write
  write_announce,   // WriteAnnounce
  read,             // Access
  accessed,         // Accessed
  atomic,           // Atomic, operands, compares
  atomic_reply,     // Status, results
  credit,           // Prefix
  credit_request,   // Amount: the cost of the message that waits, or 0 if none does
  credit_recall,    // Prefix
  credit_returned,  // Amount
  notice,           // Prefix, payload
  retire,           // Prefix
  keep,             // Prefix
  goodbye,          // Amount: how many messages marked `confirming` arrived
  flush,            // Prefix
  flushed,          // Prefix
  matched,          // Amount: the source of the announcement that was marked `fence`
  helped,           // Prefix: the helper thread has handled a packet of a transfer
  key_query,        // Amount: the key
  key_answer,       // KeyAnswer
  recall,           // Amount: the source of an announcement, with that announcement's flag `tagged`
  share,            // Offer, SharedBuffer
};

namespace flag {
inline constexpr uint8_t tagged = 1;
inline constexpr uint8_t has_data = 2;
inline constexpr uint8_t wants_ack = 4;
inline constexpr uint8_t confirming = 8;  // the sender awaits its adapter's word on this message
inline constexpr uint8_t copy = 16;       // pull: send the bytes as packets
inline constexpr uint8_t fetch = 32;      // atomic, accessed: the initiator reads
inline constexpr uint8_t fence = 64;      // announce: answer `matched` once all earlier messages have
inline constexpr uint8_t idle = 128;      // retire: the sender is only short of connections, and stays
inline constexpr uint8_t on_gpu = 128;    // pull, read: the sink can take a `share`
}  // namespace flag

// Starts every packet.
struct Prefix {
  Kind kind;
  uint8_t flags;
  uint16_t acks;    // messages marked wants_ack that have arrived since the last count
  uint32_t credit;  // bytes of credit for the recipient to spend
};

struct Envelope {
  Prefix prefix;
  uint64_t tag;
  uint64_t data;
};

struct FirstSegment {
  Prefix prefix;
  uint64_t tag;
  uint64_t data;
  uint64_t length;
};

// A range of a region.
struct Window {
  uint64_t address;
  uint64_t key;
  uint64_t length;
};

// Memory that the recipient may read. The keys are its link's own.
struct Exposed {
  uint64_t address;
  uint64_t key;
  uint64_t length;
  std::array<uint32_t, 4> rail_keys{};
};

// Bytes that wait at a source. `first` is empty, or holds their start.
struct Stream {
  uint64_t source;
  uint64_t length;
  Exposed first;
};

struct Announce {
  Prefix prefix;
  uint64_t tag;
  uint64_t data;
  Stream stream;
};

struct Pull {
  Prefix prefix;
  uint64_t source;
  uint64_t sink;
  uint64_t begin;
  uint64_t end;
};

struct Offer {
  Prefix prefix;
  uint64_t sink;
  uint64_t source;
  uint64_t offset;
  Exposed window;
};

struct Release {
  Prefix prefix;
  uint64_t source;
  uint64_t offset;  // of the offer that has been read
};

struct Data {
  Prefix prefix;
  uint64_t sink;
  uint64_t source;  // 0 if nothing waits for `done`
  uint64_t offset;
};

// Error numbers differ between architectures, so the wire has its own.
enum class Outcome : uint64_t { success, denied, failed, cancelled };

struct Status {
  Prefix prefix;
  uint64_t request;
  Outcome outcome;
};

struct Write {
  Prefix prefix;
  uint64_t request;
  uint64_t address;
  uint64_t key;
  uint64_t data;
};

struct WriteAnnounce {
  Prefix prefix;
  uint64_t address;
  uint64_t key;
  uint64_t data;
  Stream stream;
};

struct Access {
  Prefix prefix;
  uint64_t sink;
  Window window;
};

// The adapter has done an access that the target wants to hear of.
struct Accessed {
  Prefix prefix;
  uint64_t data;
  Window window;
};

// One run of elements. Each names the whole range, so that a bad range changes nothing.
struct Atomic {
  Prefix prefix;
  uint64_t request;
  uint64_t address;
  uint64_t key;
  uint64_t data;
  uint32_t length;
  uint32_t offset;
  uint32_t run_bytes;
  uint16_t datatype;
  uint16_t op;
};

// How the adapter reaches the region that a key names.
struct KeyAnswer {
  enum Bits : uint32_t { exists = 1, readable = 2, writable = 4, counted = 8 };

  Prefix prefix;
  Window region;  // as peers name it
  uint64_t base;  // what the adapter calls its first byte
  uint32_t rkey;
  uint32_t bits;  // without a right, such accesses go as packets
};

struct Amount {
  Prefix prefix;
  uint64_t value;
};

static_assert(sizeof(Prefix) == 8 && sizeof(Envelope) == 24 && sizeof(FirstSegment) == 32);
static_assert(sizeof(Announce) == 80 && sizeof(Pull) == 40 && sizeof(Offer) == 72 && sizeof(Release) == 24);
static_assert(sizeof(Data) == 32 && sizeof(Status) == 24 && sizeof(Write) == 40 &&
              sizeof(WriteAnnounce) == 88);
static_assert(sizeof(Access) == 40 && sizeof(Accessed) == 40 && sizeof(Atomic) == 56 && sizeof(Amount) == 16);
static_assert(sizeof(KeyAnswer) == 48);

// Room for the largest header that a payload follows.
inline constexpr size_t header_room = 64;
inline constexpr size_t max_segmented_bytes = size_t{128} << 10;
inline constexpr size_t max_reply_bytes = 8192;
// Packets of RMA and atomics that may be unanswered. It bounds what an initiator can make a target hold.
inline constexpr size_t max_unanswered = 256;
// What each side may spend on a new connection.
inline constexpr size_t credit_floor = 16384;

// What a message costs its sender: no less than the memory that it takes if it waits unmatched.
constexpr size_t message_cost(size_t payload_bytes) noexcept {
  return 128 + payload_bytes + payload_bytes / 8;
}
inline constexpr size_t announce_cost = message_cost(64);

using Bytes = std::span<const std::byte>;

// Copies the header out before anything checks it, as the peer may still be able to write to the packet,
// and leaves the payload in `packet`.
template <class Header>
[[nodiscard]] bool take_header(Bytes& packet, Header& header) noexcept {
  static_assert(std::has_unique_object_representations_v<Header>);
  if (packet.size() < sizeof header) return false;
  std::memcpy(&header, packet.data(), sizeof header);
  packet = packet.subspan(sizeof header);
  return true;
}

inline const Prefix& prefix_of(const Prefix& header) noexcept { return header; }
template <class Header>
const Prefix& prefix_of(const Header& header) noexcept {
  return header.prefix;
}

// Word by word: a wider copy would stall on the narrow stores that have just built the header.
template <class Header>
[[gnu::always_inline]] inline std::byte* put_header(std::byte* packet, const Header& header, uint16_t acks,
                                                    uint32_t credit) noexcept {
  const Prefix& prefix = prefix_of(header);
  uint64_t word = static_cast<uint64_t>(prefix.kind) | uint64_t{prefix.flags} << 8 | uint64_t{acks} << 16 |
                  uint64_t{credit} << 32;
  std::memcpy(packet, &word, sizeof word);
#pragma GCC unroll 8
  for (size_t offset = sizeof word; offset < sizeof header; offset += sizeof word) {
    std::memcpy(&word, reinterpret_cast<const std::byte*>(&header) + offset, sizeof word);
    std::memcpy(packet + offset, &word, sizeof word);
  }
  return packet + sizeof header;
}

}  // namespace pinion::wire
