#include "core/completion_queue.h"

#include <rdma/fi_errno.h>

#include <algorithm>

#include "base/os/system.h"
#include "observe/log.h"

namespace pinion {
namespace {

constexpr size_t min_backlog = 65536;
// A program that fills the ring again and again should not allocate each time.
constexpr uint64_t keep_grown_ns = second_ns;

}  // namespace

CompletionQueue::CompletionQueue(size_t size_hint)
    : ring_(resting_capacity), backlog_(std::max(size_hint, min_backlog)) {}

void CompletionQueue::push_error(const Completion& completion, int error, size_t overflow_bytes,
                                 std::string_view reason) noexcept {
  try {
    failures_.push_back({tail_, {completion, error, overflow_bytes, std::string(reason)}});
  } catch (const std::bad_alloc&) {
    note_overrun();
    return;
  }
  find_next_failure();
  sleepers_.wake_all();
}

std::optional<FailedCompletion> CompletionQueue::pop_failure() noexcept {
  if (!failure_is_next()) return std::nullopt;
  FailedCompletion failure{.error = FI_EOVERRUN};
  if (!failures_.empty() && failures_.front().position == head_) {
    failure = std::move(failures_.front().failure);
    failures_.pop_front();
  } else {
    overrun_position_ = never;
  }
  find_next_failure();
  return failure;
}

void CompletionQueue::find_next_failure() noexcept {
  failure_position_ = std::min(overrun_position_, failures_.empty() ? never : failures_.front().position);
}

void CompletionQueue::note_overrun() noexcept {
  PINION_WARN("out of memory with {} unread completions: one was lost", tail_ - head_ + failures_.size());
  overrun_position_ = std::min(overrun_position_, tail_);
  find_next_failure();
  sleepers_.wake_all();
}

bool CompletionQueue::grow() noexcept {
  grown_ns_ = now_ns();
  if (resize(2 * capacity())) return true;
  note_overrun();
  return false;
}

void CompletionQueue::shrink() noexcept {
  if (head_ == tail_ && now_ns() - grown_ns_ >= keep_grown_ns) resize(resting_capacity);
}

bool CompletionQueue::resize(size_t capacity) noexcept {
  try {
    std::vector<Completion> ring(capacity);
    for (uint64_t at = head_; at != tail_; ++at) ring[at & (capacity - 1)] = ring_[at & mask_];
    ring_ = std::move(ring);
    mask_ = capacity - 1;
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace pinion
