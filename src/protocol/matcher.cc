#include "protocol/matcher.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "base/prefetch.h"

namespace pinion {
namespace {

constexpr size_t min_chains = 256;
constexpr size_t chains_worth_freeing = 16384;
constexpr int max_unhashed_bits = 8;

// Indexed entries always form the front of a queue.
template <class Queue, class IsIndexed>
auto first_unindexed(Queue& queue, IsIndexed is_indexed) noexcept {
  auto entry = queue.end();
  while (entry != queue.begin() && !is_indexed(*std::prev(entry))) --entry;
  return entry;
}

template <class Queue>
Arrival* first_taken(Queue& queue, const Selector& selector) noexcept {
  for (Arrival& arrival : queue) {
    // It spans two cache lines, which would otherwise come one after the other.
    prefetch_to_write(&arrival);
    prefetch_to_write(arrival.payload());
    if (selector.takes(arrival.peer, arrival.tag)) return &arrival;
  }
  return nullptr;
}

// The oldest receive that takes a message, over several queues.
struct OldestTaker {
  const Peer* from;
  uint64_t tag;
  uint64_t before;
  Receive* found = nullptr;

  template <class Queue>
  void look_in(Queue& queue) noexcept {
    for (auto& entry : queue) {
      auto& receive = static_cast<Receive&>(entry);
      if (receive.sequence >= before) return;
      if (!selector_of(receive).takes(from, tag)) continue;
      found = &receive;
      before = receive.sequence;
      return;
    }
  }
};

}  // namespace

template <class T, ListHook T::*Hook>
bool Matcher::Index<T, Hook>::fit(size_t count) noexcept {
  if (count <= chains_.size()) [[likely]]
    return true;
  try {
    Chains(std::bit_ceil(std::max(count, min_chains))).swap(chains_);
    shift_ = 64 - static_cast<unsigned>(std::countr_zero(chains_.size()));
  } catch (const std::bad_alloc&) {
    // Longer chains, or a plain scan, are slower but give the same answer.
  }
  return !chains_.empty();
}

template <class T, ListHook T::*Hook>
bool Matcher::Index<T, Hook>::too_big_for(size_t count) const noexcept {
  return chains_.size() > chains_worth_freeing && count < chains_.size() / 16;
}

uint64_t Matcher::hash(const Peer* peer, uint64_t tag) const noexcept {
  constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  const uint64_t key = (tag & ~unhashed_bits_) + reinterpret_cast<uintptr_t>(peer) * 0xff51afd7ed558ccd;
  return (key ^ key >> 32) * golden_ratio;
}

// Returns whether a receive with this mask can go by the hash, widening the hash's blind spot if that is
// cheap.
bool Matcher::make_hashable(uint64_t ignore) noexcept {
  if ((ignore & ~unhashed_bits_) == 0) [[likely]]
    return true;
  if (std::popcount(ignore | unhashed_bits_) > max_unhashed_bits) return false;
  unhashed_bits_ |= ignore;
  forget_receive_index();
  arrivals_by_tag_.clear();
  arrivals_by_source_.clear();
  return true;
}

void Matcher::forget_receive_index() noexcept {
  receives_.clear();
  wildcards_.clear();
  indexed_by_source_ = indexed_by_tag_ = false;
}

bool Matcher::index_receives() noexcept {
  if (!receives_.holds(posted_count_)) {
    forget_receive_index();
    if (!receives_.fit(posted_count_)) return false;
  }
  const auto is_indexed = [](Request& request) { return static_cast<Receive&>(request).chain.is_linked(); };
  for (auto entry = first_unindexed(posted_, is_indexed); entry != posted_.end(); ++entry) {
    auto& receive = static_cast<Receive&>(*entry);
    const uint64_t unhashed_before = unhashed_bits_;
    if (!make_hashable(receive.ignore)) {
      wildcards_.push_back(receive);
    } else if (unhashed_bits_ == unhashed_before) {
      receives_.chain(hash(receive.peer, receive.tag)).push_back(receive);
      (receive.peer != nullptr ? indexed_by_source_ : indexed_by_tag_) = true;
    } else {
      return false;  // the index was just emptied; the next search builds it again
    }
  }
  return true;
}

Receive* Matcher::find_queued(const Peer* from, uint64_t tag, uint64_t before) noexcept {
  if (!has_queued() || static_cast<Receive&>(posted_.front()).sequence >= before) return nullptr;
  if (Receive* oldest = find_in_order(from, tag)) return oldest;
  OldestTaker taker{from, tag, before};
  if (!index_receives()) {
    taker.look_in(posted_);
    return taker.found;
  }
  if (indexed_by_source_) taker.look_in(receives_.chain(hash(from, tag)));
  if (indexed_by_tag_) taker.look_in(receives_.chain(hash(nullptr, tag)));
  taker.look_in(wildcards_);
  return taker.found;
}

// The mask of most queued receives, if most share one: Boyer and Moore's majority vote.
uint64_t Matcher::usual_ignore() const noexcept {
  uint64_t leader = 0;
  size_t lead = 0;
  for (const Request& request : posted_) {
    const uint64_t ignore = static_cast<const Receive&>(request).ignore;
    if (lead == 0) leader = ignore;
    lead = ignore == leader ? lead + 1 : lead - 1;
  }
  return leader;
}

Receive* Matcher::find_by_context(const void* context, size_t depth) noexcept {
  // From both ends at once: programs cancel in the order of posting, or in reverse.
  auto older = posted_.begin();
  auto newer = posted_.rbegin();
  for (size_t left = std::min(depth, (posted_count_ + 1) / 2); left != 0; --left, ++older, ++newer) {
    for (Request* request : {&*older, &*newer}) {
      if (static_cast<Receive*>(request)->context == context) return static_cast<Receive*>(request);
    }
  }
  return nullptr;
}

template <ListHook Arrival::*Hook>
Arrival* Matcher::search_index(Index<Arrival, Hook>& index, const Selector& selector) noexcept {
  if (!index.fit(arrived_count_)) return first_taken(arrived_, selector);
  const auto is_indexed = [](Arrival& arrival) { return (arrival.*Hook).is_linked(); };
  for (auto arrival = first_unindexed(arrived_, is_indexed); arrival != arrived_.end(); ++arrival) {
    index.chain(hash(selector.peer == nullptr ? nullptr : arrival->peer, arrival->tag)).push_back(*arrival);
  }
  return first_taken(index.chain(hash(selector.peer, selector.tag)), selector);
}

[[gnu::flatten]] Arrival* Matcher::search_arrivals(const Selector& selector) noexcept {
  if (!make_hashable(selector.ignore)) return first_taken(arrived_, selector);
  return selector.peer == nullptr ? search_index(arrivals_by_tag_, selector)
                                  : search_index(arrivals_by_source_, selector);
}

void Matcher::remove(Arrival& arrival) noexcept {
  arrival.queue.unlink();
  arrival.by_tag.unlink();
  arrival.by_source.unlink();
  // Here too, since a program that has drained its backlog may not poll again for a long time.
  if (--arrived_count_ == chains_worth_freeing / 16) trim();
}

void Matcher::trim() noexcept {
  parked.trim();
  parking_depth_ = std::clamp(2 * posted_count_, min_parking_depth, parking_depth_);
  if (receives_.too_big_for(posted_count_)) forget_receive_index();
  if (arrivals_by_tag_.too_big_for(arrived_count_)) arrivals_by_tag_.clear();
  if (arrivals_by_source_.too_big_for(arrived_count_)) arrivals_by_source_.clear();
}

}  // namespace pinion
