// What an endpoint asks of its engine. The caller has checked the arguments against the limits here.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

#include <cstddef>
#include <cstdint>

#include "engine/request/buffers.h"

namespace pinion {

inline constexpr size_t max_inject_bytes = 1024;  // of a message or write; of an atomic's operands
inline constexpr size_t max_message_bytes = size_t{1} << 47;
inline constexpr size_t max_atomic_bytes = size_t{1} << 30;
inline constexpr size_t max_notice_bytes = 1024;
// Past these, a post gives FI_EAGAIN.
inline constexpr size_t max_operations_per_peer = 16384;
// For one endpoint's injects that could not leave. Each counts as its length and queued_inject_overhead.
inline constexpr size_t max_queued_inject_bytes = 16 << 20;
inline constexpr size_t queued_inject_overhead = 256;
inline constexpr size_t max_posted_receives = size_t{1} << 22;

// In every operation, `flags` holds libfabric's operation flags, with FI_COMPLETION set exactly when
// success should write an entry. `descriptor` is 0, or the key of the region of the first buffer.

struct SendOperation {
  BufferView buffers;
  size_t length;  // of all buffers
  fi_addr_t peer;
  uint64_t flags;  // with FI_MSG or FI_TAGGED
  uint64_t tag;
  uint64_t data;
  void* context;
  uint64_t descriptor;
};

struct ReceiveOperation {
  BufferView buffers;
  size_t length;
  fi_addr_t peer;  // FI_ADDR_UNSPEC for any
  uint64_t flags;  // with FI_MSG or FI_TAGGED; FI_PEEK, FI_CLAIM, FI_DISCARD and FI_MULTI_RECV act here
  uint64_t tag;
  uint64_t ignore;
  void* context;
  uint64_t descriptor;
};

struct RmaOperation {
  BufferView buffers;
  size_t length;
  fi_addr_t peer;
  uint64_t flags;  // with FI_READ or FI_WRITE
  uint64_t address;
  uint64_t key;
  uint64_t data;
  void* context;
  uint64_t descriptor;
};

// Buffers are measured in bytes. Those that the operation uses all have `length`; the others are empty.
struct AtomicOperation {
  BufferView operands;  // empty for FI_ATOMIC_READ
  BufferView compares;
  BufferView results;
  size_t length;
  fi_addr_t peer;
  uint64_t flags;  // with FI_READ if it fetches, else FI_WRITE
  uint64_t address;
  uint64_t key;
  fi_datatype datatype;
  fi_op op;
  uint64_t data;
  void* context;
};

// An inject that asks for no completion: nobody may ever poll for it.
constexpr bool is_unattended(uint64_t flags) noexcept {
  return (flags & (FI_INJECT | FI_COMPLETION | FI_READ)) == FI_INJECT;
}

}  // namespace pinion
