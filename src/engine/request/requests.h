// The requests: one for each operation or bulk transfer that outlasts the call that starts it. Members
// without an initialiser are set by whoever starts the request.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "base/containers/indexed_queue.h"
#include "base/containers/list.h"
#include "base/containers/pool.h"
#include "engine/request/operations.h"
#include "engine/request/states.h"
#include "engine/wire/wire.h"
#include "link/link.h"
#include "observe/trace.h"

namespace pinion {

class Completions;
struct DeviceTransfer;
struct Inbox;
struct Peer;
struct Region;

// Why a request failed, or nothing. The text is for fi_cq_strerror, which adds the peer's name.
struct Failure {
  int error = 0;  // a positive FI_E code
  std::string_view reason;
};

Failure failure_of(wire::Outcome outcome) noexcept;
inline constexpr Failure cancelled{ECANCELED, ""};
inline constexpr Failure no_memory_for_transfer{ENOMEM, "there is no memory for the transfer"};
inline constexpr Failure device_copy_failed{EIO, "the device memory here could not be copied"};

struct Request {
  PoolId id;
  Peer* peer;  // null for a receive from anyone that has not matched
  size_t length;
  uint64_t born_ns;
  RequestKind kind;
  RequestState state;
  int error = 0;  // the first one, kept until whatever is in flight has ended
};

// A token names a request, and one of its two chunks, to a link. It is the id with the kind in its spare
// bits.
inline uint64_t token_of(const Request& request, unsigned chunk = 0) noexcept {
  return request.id | (static_cast<uint64_t>(request.kind) << 1 | chunk) << pool_slot_bits;
}
inline PoolId token_id(uint64_t token) noexcept { return token & ~(uint64_t{0xff} << pool_slot_bits); }
inline unsigned token_chunk(uint64_t token) noexcept { return token >> pool_slot_bits & 1; }
inline RequestKind token_kind(uint64_t token) noexcept {
  return static_cast<RequestKind>(token >> (pool_slot_bits + 1) & 0x7f);
}

[[gnu::cold]] void record_state(const Request& request) noexcept;
[[gnu::cold]] void report_illegal_step(const Request& request, RequestState to) noexcept;

// Whoever makes a request calls this once it is sure to be kept, so that a refused call leaves no trace.
inline void trace_state(const Request& request) noexcept {
  if (tracing.load(std::memory_order_relaxed)) [[unlikely]]
    record_state(request);
}

// The one place where a request changes state.
inline void step(Request& request, RequestState to) noexcept {
  if (!may_step(request.kind, request.state, to)) [[unlikely]]
    report_illegal_step(request, to);
  request.state = to;
  trace_state(request);
}

// The same, with the table read at compile time for the step that is expected.
template <RequestKind Kind, RequestState From, RequestState To>
void step_as_usual(Request& request) noexcept {
  static_assert(may_step(Kind, From, To));
  if (request.kind != Kind || request.state != From) [[unlikely]]
    return step(request, To);
  request.state = To;
  trace_state(request);
}

inline void step_to_end(Request& request, Failure failure) noexcept {
  step(request, failure.error != 0 ? RequestState::failed : RequestState::done);
}

// Something that the application posted.
struct Posted : Request {
  void* context;
  uint64_t flags;
  uint64_t descriptor;
  Buffers buffers;
};

// What the application learns of a message.
struct MessageHead {
  uint64_t tag;
  uint64_t data;
  size_t length;
  uint8_t flags;  // wire flags
};

struct Receive : Posted, Indexed {
  Inbox* inbox;  // that it was posted to
  uint64_t tag;
  uint64_t ignore;
  uint64_t sequence;    // the order of posting
  MessageHead message;  // once matched
  PoolId sink;          // while transferring

  // A multi-receive buffer gives each message a receive of its own for a part of it.
  Receive* whole = nullptr;
  size_t used_bytes;
  size_t live_parts;
};

// A send, an RMA operation or an atomic.
struct Transmit : Posted, Indexed {
  // One that has been `reported` as cancelled lives on, without its buffers, until the peer has answered.
  enum class Cancel : uint8_t { no, requested, reported };

  const Completions* completions;  // of the endpoint that posted it
  ListHook queue;
  uint64_t data;
  size_t started_bytes = 0;
  size_t in_flight = 0;  // packets that await a reply, or pieces that await the adapter
  PoolId transfer = 0;   // its source or sink, while transferring
  void* copy = nullptr;  // of injected bytes, from the slab heap
  bool left_to_helper = false;
  Cancel cancel = Cancel::no;

  [[nodiscard]] bool has_started() const noexcept {
    return state != RequestState::queued && state != RequestState::fenced;
  }
};
using TransmitQueue = List<Transmit, &Transmit::queue>;

struct Send : Transmit {
  uint64_t tag;
};

struct Rma : Transmit {
  uint64_t address;
  uint64_t key;
  RemoteBuffer direct;             // the same place, as the adapter knows it
  uint64_t sequence = UINT64_MAX;  // the order in which it first went to the adapter
  uint8_t refusals = 0;            // of a remembered key
  bool has_asked = false;          // about its key, since the last refusal
  bool must_repeat = false;        // the adapter has dropped it, for a dead key or with a connection
  bool by_packets = false;         // found unfit for the adapter
  bool in_statistics = false;
  bool counted;             // its region wants a notice
  std::byte last_byte;      // read ahead of an access that may take several work requests
  bool reads_back = false;  // a write to device memory, whose last byte has yet to be read after it
  Pin device_pin;           // of its own buffer, if that is device memory
};

struct Atomic : Transmit {
  uint64_t address;
  uint64_t key;
  fi_datatype datatype;
  fi_op op;
  size_t answered_bytes = 0;
  size_t run_bytes = 0;  // of the elements in one packet
  wire::Outcome outcome = wire::Outcome::success;
  Buffers compares;
  Buffers results;
};

struct Transfer;

// Whoever starts a transfer hears of its end, exactly once. The transfer is freed when the call returns.
class TransferClient {
 public:
  virtual void on_transfer_end(const Transfer& transfer, Failure failure) noexcept = 0;

 protected:
  ~TransferClient() = default;
};

// Null if there is no memory. The buffers outlive it.
DeviceTransfer* new_device_transfer(BufferView buffers) noexcept;
struct DeleteDeviceTransfer {
  void operator()(DeviceTransfer* device) const noexcept;
};

// One end of a bulk transfer. It serves `owner`, a request of ours, or else a peer's access to `region`.
struct Transfer : Request {
  // Two chunks in flight let pinning overlap with reading.
  static constexpr size_t max_chunks = 2;

  ListHook queue;
  TransferClient* client;
  Posted* owner = nullptr;
  const Region* region = nullptr;
  uint64_t remote_id = 0;  // of the other end, once known
  size_t cursor = 0;       // bytes offered or copied so far
  size_t end;              // bytes that the sink wants
  Buffers buffers;
  // Null for host memory. Resetting it waits for the GPU's copies.
  std::unique_ptr<DeviceTransfer, DeleteDeviceTransfer> device;
};
using TransferQueue = List<Transfer, &Transfer::queue>;

// The end that has the bytes.
struct Source : Transfer {
  struct Chunk {
    size_t offset = 0;
    Exposure exposure;  // empty while unused
  };
  std::array<Chunk, max_chunks> chunks;
  bool sink_on_gpu = false;
};

// The end that wants them.
struct Sink : Transfer {
  struct Chunk {
    size_t offset = 0;
    wire::Exposed window{};  // empty while unused
    size_t started_bytes = 0;
    size_t in_flight = 0;  // reads
    bool has_gap = false;  // one was lost, so it starts again once the others have ended
  };
  std::array<Chunk, max_chunks> chunks;
  uint64_t data = 0;  // the CQ data and the flags of a peer's write
  uint8_t wire_flags = 0;
  uint8_t losses = 0;  // times that its reads were lost with a connection
};

// A message that came before its receive. Its payload, or an Announcement, follows it in memory.
struct UnexpectedMessage : Indexed {
  enum class Form : uint8_t { whole, assembling, announced, cut_off };
  struct Announcement {
    wire::Stream stream;
    uint64_t connection;  // the source exists only on the connection that announced it
  };

  Peer* peer;
  uint64_t tag;
  uint64_t data;
  uint32_t stored_bytes;
  uint16_t fence;  // how many match fences of the peer came before it
  uint8_t flags;   // wire flags
  Form form;

  std::byte* payload() noexcept { return reinterpret_cast<std::byte*>(this + 1); }
  const Announcement& announcement() noexcept {
    return *std::launder(reinterpret_cast<const Announcement*>(payload()));
  }
  MessageHead head() noexcept {
    return {tag, data, form == Form::announced ? announcement().stream.length : stored_bytes, flags};
  }
};

static_assert(sizeof(UnexpectedMessage) + 16 < wire::message_cost(0));
static_assert(sizeof(UnexpectedMessage) + sizeof(UnexpectedMessage::Announcement) < wire::announce_cost);

inline bool is_valid(const wire::Stream& stream) noexcept {
  return stream.source != 0 && stream.length <= max_message_bytes && stream.first.length <= stream.length;
}

}  // namespace pinion
