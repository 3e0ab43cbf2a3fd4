// Pairs messages with receives, oldest first.
//
// Traffic that matches in order needs only the heads of two queues. The hash indexes are brought up to
// date when a head does not match, so each entry is hashed once at most, and often never. If the queue of
// receives is deep then, its plain ones are parked instead.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/containers/list.h"
#include "base/os/pages.h"
#include "engine/arrival_queue.h"
#include "engine/parked_receives.h"
#include "engine/requests.h"
#include "engine/selector.h"

namespace pinion {

inline Selector selector_of(const Receive& receive) noexcept {
  return {receive.peer, receive.tag, receive.ignore};
}

class Matcher {
 public:
  // A shallower queue and its index stay in the processor's cache.
  static constexpr size_t min_parking_depth = 512;

  Matcher(PoolStats& memory, const SlabHeap& heap) noexcept : parked(memory), arrivals(heap) {}

  uint64_t take_sequence() noexcept { return next_sequence_++; }
  void post(Receive& receive) noexcept {
    receive.sequence = take_sequence();
    posted_.push_back(receive);
    ++posted_count_;
  }
  void remove(Receive& receive) noexcept {
    receive.queue.unlink();
    receive.chain.unlink();
    --posted_count_;
  }
  [[nodiscard]] bool has_queued() const noexcept { return posted_count_ != 0; }
  // The head of a queue that is not empty, if it takes the message.
  [[nodiscard]] Receive* find_in_order(const Peer* from, uint64_t tag) noexcept {
    auto& oldest = static_cast<Receive&>(posted_.front());
    return selector_of(oldest).takes(from, tag) ? &oldest : nullptr;
  }
  // The oldest queued receive that takes the message, among those older than a sequence number.
  [[nodiscard]] Receive* find_queued(const Peer* from, uint64_t tag, uint64_t before = UINT64_MAX) noexcept;
  // The oldest of all receives that take the message, if that one is parked.
  [[nodiscard, gnu::always_inline]] ParkedReceive* find_parked(const Peer* from, uint64_t tag) noexcept {
    if (parked.empty()) [[likely]]
      return nullptr;
    ParkedReceive* found = parked.find(from, tag);
    return found == nullptr || !has_queued() || find_queued(from, tag, found->sequence) == nullptr ? found
                                                                                                   : nullptr;
  }
  // Looks at no more than so many receives at each end of the queue.
  [[nodiscard]] Receive* find_by_context(const void* context, size_t depth) noexcept;

  [[nodiscard]] bool wants_parking() const noexcept { return posted_count_ >= parking_depth_; }
  // `park` may remove the receive.
  template <class Park>
  void offer_queued(Park park) noexcept {
    const uint64_t ignore = parked.empty() ? usual_ignore() : parked.ignore();
    parked.reserve(parked.size() + posted_count_);
    for (auto next = posted_.begin(); next != posted_.end();) {
      auto& receive = static_cast<Receive&>(*next++);
      if (receive.ignore == ignore) park(receive);
    }
    parking_depth_ = std::max(min_parking_depth, 2 * posted_count_);
  }

  // Gives back the memory of indexes that have outgrown their queues.
  void trim() noexcept;

  ParkedReceives parked;
  ArrivalQueue arrivals;

 private:
  using Chain = List<Receive, &Receive::chain>;
  using Chains = std::vector<Chain, PageAllocator<Chain>>;

  Chain& chain(const Peer* peer, uint64_t tag) noexcept { return chains_[hash_(peer, tag) >> shift_]; }
  [[nodiscard]] uint64_t usual_ignore() const noexcept;
  bool index_receives() noexcept;
  void grow_index() noexcept;
  void forget_index() noexcept;

  RequestQueue posted_;
  uint64_t next_sequence_ = 0;
  size_t posted_count_ = 0;
  size_t parking_depth_ = min_parking_depth;  // higher while many receives cannot be parked

  MatchHash hash_;
  Chains chains_;
  unsigned shift_ = 0;
  // Which keys the index has been given. A needless look would fetch some other receive from memory.
  bool indexed_by_source_ = false;
  bool indexed_by_tag_ = false;
  Chain wildcards_;
};

}  // namespace pinion
