// The application's completion queue: a software ring that grows, and shrinks again when drained.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/address.h"
#include "core/wakeup.h"

namespace pinion {

// Begins like fi_cq_tagged_entry, of which every other format is a prefix.
struct Completion {
  void* context;
  uint64_t flags;
  size_t length;
  void* buffer;
  uint64_t data;
  uint64_t tag;
  fi_addr_t source;
};

struct FailedCompletion {
  Completion completion;
  int error;
  size_t overflow_bytes;
  std::string reason;
  std::optional<Address> unknown_source;  // with FI_SOURCE_ERR
};

// Successes and failures are read in the order in which they were pushed.
class CompletionQueue {
 public:
  explicit CompletionQueue(size_t size_hint);

  // Both wake a sleeping reader. If memory runs out, the reader gets FI_EOVERRUN.
  [[gnu::always_inline]] void push(const Completion& completion) noexcept {
    if (tail_ - head_ > mask_ && !grow()) [[unlikely]]
      return;
    ring_[tail_++ & mask_] = completion;
    sleepers_.wake_all();
  }
  // `error` is a positive FI_E code; `reason` is what fi_cq_strerror will say.
  void push_error(const Completion& completion, int error, size_t overflow_bytes,
                  std::string_view reason) noexcept;
  void push_unknown_source(const Completion& completion, const Address& source) noexcept;
  // Turns an unread failure of this operation into FI_ECANCELED, and returns whether there was one. A program
  // that cancels an operation may take no other error for its end.
  bool cancel_failure(const void* context) noexcept;
  // So many entries are unread that new transmit operations should get FI_EAGAIN.
  [[nodiscard]] bool backlogged() const noexcept { return tail_ - head_ + failures_.size() >= backlog_; }

  // How many successes come before the first failure.
  [[nodiscard]] size_t ready() const noexcept {
    return (tail_ < failure_position_ ? tail_ : failure_position_) - head_;
  }
  // Needs ready(). The entry is valid until the next push.
  const Completion& pop() noexcept { return ring_[head_++ & mask_]; }
  [[nodiscard]] bool failure_is_next() const noexcept { return failure_position_ == head_; }
  std::optional<FailedCompletion> pop_failure() noexcept;
  [[nodiscard]] bool empty() const noexcept { return head_ == tail_ && !failure_is_next(); }

  // Gives back the memory of a burst that is over. Cheap otherwise.
  void trim() noexcept {
    if (mask_ >= resting_capacity) [[unlikely]]
      shrink();
  }
  [[nodiscard]] size_t capacity() const noexcept { return mask_ + 1; }
  [[nodiscard]] WakeList& sleepers() noexcept { return sleepers_; }

  static constexpr size_t resting_capacity = 256;

 private:
  struct QueuedFailure {
    uint64_t position;  // the tail when it was pushed
    FailedCompletion failure;
    bool indexed = false;  // this one and all before it
  };
  static constexpr uint64_t never = UINT64_MAX;

  [[gnu::cold]] bool grow() noexcept;
  void shrink() noexcept;
  bool resize(size_t capacity) noexcept;
  void push_failure(FailedCompletion failure);
  void unindex(const QueuedFailure& queued) noexcept;
  void note_overrun() noexcept;
  void find_next_failure() noexcept;

  std::vector<Completion> ring_;
  uint64_t mask_ = resting_capacity - 1;
  uint64_t head_ = 0;
  uint64_t tail_ = 0;
  uint64_t failure_position_ = never;
  size_t backlog_;
  WakeList sleepers_;
  std::list<QueuedFailure> failures_;
  std::unordered_multimap<const void*, QueuedFailure*> by_context_;  // filled only by cancel_failure
  uint64_t overrun_position_ = never;
  uint64_t grown_ns_ = 0;
};

}  // namespace pinion
