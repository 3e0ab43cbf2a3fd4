#include "core/completion_queue.h"

#include <rdma/fi_errno.h>

#include <algorithm>

#include "base/error.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion {
namespace {

constexpr size_t min_backlog = 65536;
// A program that fills the ring again and again should not allocate each time.
constexpr uint64_t keep_grown_ns = second_ns;

// The others say that a message was received, or that none was there.
bool can_be_cancelled(const FailedCompletion& failure) noexcept {
  return failure.completion.context != nullptr && !failure.unknown_source && failure.error != FI_ETRUNC &&
         failure.error != FI_ENOMSG && failure.error != FI_ECANCELED;
}

}  // namespace

CompletionQueue::CompletionQueue(size_t size_hint)
    : ring_(resting_capacity), backlog_(std::max(size_hint, min_backlog)) {}

void CompletionQueue::push_failure(FailedCompletion failure) {
  failures_.push_back({tail_, std::move(failure)});
  find_next_failure();
  sleepers_.wake_all();
}

void CompletionQueue::push_error(const Completion& completion, int error, size_t overflow_bytes,
                                 std::string_view reason) noexcept {
  if (!try_allocating([&] { push_failure({completion, error, overflow_bytes, std::string(reason)}); }))
    note_overrun();
}

void CompletionQueue::push_unknown_source(const Completion& completion, const Address& source) noexcept {
  const FailedCompletion failure{
      .completion = completion, .error = FI_EADDRNOTAVAIL, .unknown_source = source};
  if (!try_allocating([&] { push_failure(failure); })) note_overrun();
}

bool CompletionQueue::cancel_failure(const void* context) noexcept try {
  auto next = failures_.end();
  while (next != failures_.begin() && !std::prev(next)->indexed) --next;
  for (; next != failures_.end(); ++next) {
    if (can_be_cancelled(next->failure)) by_context_.emplace(next->failure.completion.context, &*next);
    next->indexed = true;
  }
  const auto found = by_context_.find(context);
  if (found == by_context_.end()) return false;
  found->second->failure.error = FI_ECANCELED;
  by_context_.erase(found);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void CompletionQueue::unindex(const QueuedFailure& queued) noexcept {
  auto [entry, end] = by_context_.equal_range(queued.failure.completion.context);
  while (entry != end && entry->second != &queued) ++entry;
  if (entry != end) by_context_.erase(entry);
}

std::optional<FailedCompletion> CompletionQueue::pop_failure() noexcept {
  if (!failure_is_next()) return std::nullopt;
  FailedCompletion failure{.error = FI_EOVERRUN};
  if (!failures_.empty() && failures_.front().position == head_) {
    if (failures_.front().indexed) unindex(failures_.front());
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
  std::vector<Completion> ring;
  if (!try_allocating([&] { ring.resize(capacity); })) return false;
  for (uint64_t at = head_; at != tail_; ++at) ring[at & (capacity - 1)] = ring_[at & mask_];
  ring_ = std::move(ring);
  mask_ = capacity - 1;
  return true;
}

}  // namespace pinion
