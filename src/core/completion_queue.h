// The application's completion queue: a software ring that grows, and shrinks again when drained.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace pinion {

struct Completion {
  void* context;
  uint64_t flags;
  size_t length;
  void* buffer;
  uint64_t data;
  uint64_t tag;
  fi_addr_t source;
};

class CompletionQueue {
 public:
  explicit CompletionQueue(size_t size_hint);

  // Both wake a sleeping reader. If memory runs out, the reader gets FI_EOVERRUN.
  void push(const Completion& completion) noexcept;
  // `error` is a positive FI_E code; `reason` is what fi_cq_strerror will say.
  void push_error(const Completion& completion, int error, size_t overflow_bytes,
                  std::string_view reason) noexcept;
  // So many entries are unread that new transmit operations should get FI_EAGAIN.
  [[nodiscard]] bool backlogged() const noexcept;
};

}  // namespace pinion
