// The pooled requests. Members without an initialiser are set by whoever starts the request.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/containers/list.h"
#include "base/containers/pool.h"
#include "base/containers/slab_heap.h"
#include "core/completion_queue.h"
#include "core/region_table.h"
#include "engine/buffers.h"
#include "engine/states.h"
#include "engine/wire.h"
#include "link/link.h"
#include "observe/trace.h"

namespace pinion {

struct Peer;

struct Request {
  ListHook queue;  // a request waits in one queue at most
  PoolId id;
  Peer* peer;  // null for a receive from anyone that has not matched
  size_t length;
  uint64_t born_ns;
  RequestKind kind;
  RequestState state;
  int error = 0;  // the first one, kept until whatever is in flight has ended
};

using RequestQueue = List<Request, &Request::queue>;

inline bool has_started(const Request& request) noexcept {
  return request.state != RequestState::queued && request.state != RequestState::fenced;
}

// The id with the kind in its spare bits: unique among all live requests of an endpoint.
inline uint64_t token_of(const Request& request, unsigned lane = 0) noexcept {
  return request.id | (static_cast<uint64_t>(request.kind) << 1 | lane) << pool_slot_bits;
}
inline PoolId token_id(uint64_t token) noexcept { return token & ~(uint64_t{0xff} << pool_slot_bits); }
inline unsigned token_lane(uint64_t token) noexcept { return token >> pool_slot_bits & 1; }
inline RequestKind token_kind(uint64_t token) noexcept {
  return static_cast<RequestKind>(token >> (pool_slot_bits + 1) & 0x7f);
}

[[gnu::cold]] void trace_request(const Request& request) noexcept;
[[gnu::cold]] void report_illegal_step(const Request& request, RequestState to) noexcept;

inline void enter(Request& request, RequestState state) noexcept {
  request.state = state;
  if (tracing.load(std::memory_order_relaxed)) [[unlikely]]
    trace_request(request);
}

// The one place where a request changes state.
inline void step(Request& request, RequestState to) noexcept {
  if (!may_step(request.kind, request.state, to)) [[unlikely]]
    report_illegal_step(request, to);
  enter(request, to);
}

// The same, with the table read at compile time for the step that is expected.
template <RequestKind Kind, RequestState From, RequestState To>
void step_as_usual(Request& request) noexcept {
  static_assert(may_step(Kind, From, To));
  if (request.kind == Kind && request.state == From) [[likely]]
    return enter(request, To);
  step(request, To);
}

// What the application learns of a message.
struct MessageHead {
  uint64_t tag;
  uint64_t data;
  size_t length;
  uint8_t flags;  // wire flags
};

// `header` is any packet that starts a message.
template <class Header>
MessageHead head_of(const Header& header, size_t length) noexcept {
  const uint8_t flags = header.prefix.flags;
  return {(flags & wire::flag::tagged) != 0 ? header.tag : 0,
          (flags & wire::flag::has_data) != 0 ? header.data : 0, length, flags};
}

inline Completion completion_of(const MessageHead& head, void* context, void* buffer,
                                fi_addr_t source) noexcept {
  const uint64_t flags = FI_RECV | ((head.flags & wire::flag::tagged) != 0 ? FI_TAGGED : FI_MSG) |
                         ((head.flags & wire::flag::has_data) != 0 ? FI_REMOTE_CQ_DATA : 0);
  return {context, flags, head.length, buffer, head.data, head.tag, source};
}

// Something that the application posted.
struct Posted : Request {
  void* context;
  uint64_t flags;
  uint64_t descriptor;
  Buffers buffers;
};

struct Receive : Posted {
  uint64_t tag;
  uint64_t ignore;
  uint64_t sequence;
  ListHook chain;  // in the matcher's index
  MessageHead message;
  PoolId transfer;  // its sink, while transferring

  // A multi-receive buffer gives each message a receive of its own for a part of it.
  Receive* whole = nullptr;
  size_t used_bytes;
  size_t live_parts;
};

// Something that the application asked us to do to a peer.
struct Operation : Posted {
  uint64_t data;
  size_t started_bytes = 0;
  size_t in_flight = 0;  // packets that await a reply, or transfers that await the adapter
  PoolId transfer = 0;   // its source or sink, while transferring
  void* copy = nullptr;  // of injected bytes, from the slab heap
  bool behind_fence = false;
};

struct Send : Operation {
  uint64_t tag;
};

struct Rma : Operation {
  uint64_t address;
  uint64_t key;
  bool by_packets = false;  // found unfit for the adapter
  std::byte last_byte;      // read ahead of an access that may take several work requests
};

struct Atomic : Operation {
  uint64_t address;
  uint64_t key;
  fi_datatype datatype;
  fi_op op;
  size_t answered_bytes = 0;
  size_t run_bytes = 0;
  wire::Outcome outcome = wire::Outcome::success;
  Buffers compares;
  Buffers results;
};

// One end of a bulk transfer. It serves a request of ours, or else a peer's access to `region`.
struct Transfer : Request {
  // Two chunks in flight let pinning overlap with reading.
  static constexpr size_t lanes = 2;

  Posted* owner = nullptr;
  const Region* region = nullptr;
  uint64_t remote_id = 0;  // of the other end, once known
  size_t cursor = 0;       // bytes offered or copied so far
  size_t end;              // bytes that the sink wants
  Buffers buffers;
};

struct Source : Transfer {
  struct Lane {
    size_t offset = 0;
    Exposure exposure;  // empty if the lane is free
  };
  std::array<Lane, lanes> lane;
};

struct Sink : Transfer {
  struct Lane {
    size_t offset = 0;
    wire::Window window{};  // empty if the lane is free
    size_t started_bytes = 0;
    size_t in_flight = 0;
  };
  std::array<Lane, lanes> lane;
  uint64_t data = 0;  // of a peer's write
  uint8_t wire_flags = 0;
};

// A message that came before its receive. Its payload, or an Announcement, follows it in memory.
struct Arrival {
  enum class Form : uint8_t { whole, assembling, announced, cut_off };

  // By name, so that a message of one word fits one cache line.
  struct Links {
    BlockName older = no_block;
    BlockName newer = no_block;

    [[nodiscard]] bool is_linked() const noexcept { return newer != no_block; }
  };

  Links queue;
  Links by_tag;
  Links by_source;
  Peer* peer;
  uint64_t tag;
  uint64_t data;
  uint32_t stored_bytes;
  uint8_t flags;
  Form form;

  std::byte* payload() noexcept { return reinterpret_cast<std::byte*>(this + 1); }
};

MessageHead head_of(Arrival& arrival) noexcept;

struct Announcement {
  wire::Stream stream;
  uint64_t connection;  // the source exists only on the connection that announced it
};

inline bool is_valid(const wire::Stream& stream) noexcept {
  return stream.source != 0 && stream.length <= max_message_bytes && stream.first.length <= stream.length;
}

static_assert(sizeof(Arrival) + sizeof(uint64_t) == 64);
static_assert(sizeof(Arrival) + 16 < wire::message_cost(0));
static_assert(sizeof(Arrival) + sizeof(Announcement) < wire::announce_cost);

}  // namespace pinion
