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

#include "base/list.h"
#include "base/pages.h"
#include "protocol/parked_receives.h"
#include "protocol/requests.h"

namespace pinion {

// Which messages a receive takes.
struct Selector {
  const Peer* peer;  // null for any
  uint64_t tag;
  uint64_t ignore;

  [[nodiscard]] bool takes(const Peer* from, uint64_t message_tag) const noexcept {
    return ((tag ^ message_tag) & ~ignore) == 0 && (peer == nullptr || peer == from);
  }
};

inline Selector selector_of(const Receive& receive) noexcept {
  return {receive.peer, receive.tag, receive.ignore};
}

class Matcher {
 public:
  // A shallower queue and its index stay in the processor's cache.
  static constexpr size_t min_parking_depth = 512;

  explicit Matcher(PoolStats& memory) noexcept : parked(memory) {}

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

  void add(Arrival& arrival) noexcept {
    arrived_.push_back(arrival);
    ++arrived_count_;
  }
  void remove(Arrival& arrival) noexcept;
  [[nodiscard]] bool has_arrivals() const noexcept { return arrived_count_ != 0; }
  // The oldest message that the selector takes.
  [[nodiscard]] Arrival* find_arrival(const Selector& selector) noexcept {
    if (!has_arrivals()) return nullptr;
    Arrival& oldest = arrived_.front();
    return selector.takes(oldest.peer, oldest.tag) ? &oldest : search_arrivals(selector);
  }

  // Gives back the memory of indexes that have outgrown their queues.
  void trim() noexcept;

  ParkedReceives parked;

 private:
  template <class T, ListHook T::*Hook>
  class Index {
   public:
    using Chain = List<T, Hook>;

    // Makes room for `count` entries, emptying the index if it has to grow. False if it has no room at all.
    bool fit(size_t count) noexcept;
    void clear() noexcept { Chains().swap(chains_); }
    [[nodiscard]] bool holds(size_t count) const noexcept { return count <= chains_.size(); }
    [[nodiscard]] bool too_big_for(size_t count) const noexcept;
    Chain& chain(uint64_t hash) noexcept { return chains_[hash >> shift_]; }

   private:
    using Chains = std::vector<Chain, PageAllocator<Chain>>;
    Chains chains_;
    unsigned shift_ = 0;
  };

  [[nodiscard]] uint64_t usual_ignore() const noexcept;
  bool index_receives() noexcept;
  void forget_receive_index() noexcept;
  Arrival* search_arrivals(const Selector& selector) noexcept;
  template <ListHook Arrival::*Hook>
  Arrival* search_index(Index<Arrival, Hook>& index, const Selector& selector) noexcept;
  bool make_hashable(uint64_t ignore) noexcept;
  [[nodiscard]] uint64_t hash(const Peer* peer, uint64_t tag) const noexcept;

  RequestQueue posted_;
  List<Arrival, &Arrival::queue> arrived_;
  uint64_t next_sequence_ = 0;
  size_t posted_count_ = 0;
  size_t arrived_count_ = 0;
  size_t parking_depth_ = min_parking_depth;  // higher while many receives cannot be parked

  // Both MPIs ignore a few protocol bits even in an exact receive, so those bits stay out of the hash.
  uint64_t unhashed_bits_ = 0;
  Index<Receive, &Receive::chain> receives_;
  // Which keys the index has been given. A needless look would fetch some other receive from memory.
  bool indexed_by_source_ = false;
  bool indexed_by_tag_ = false;
  List<Receive, &Receive::chain> wildcards_;
  Index<Arrival, &Arrival::by_tag> arrivals_by_tag_;
  Index<Arrival, &Arrival::by_source> arrivals_by_source_;
};

}  // namespace pinion
