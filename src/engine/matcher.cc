#include "engine/matcher.h"

#include <algorithm>
#include <bit>
#include <iterator>

namespace pinion {
namespace {

constexpr size_t min_chains = 256;
constexpr size_t chains_worth_freeing = 16384;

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

void Matcher::forget_index() noexcept {
  Chains().swap(chains_);
  wildcards_.clear();
  indexed_by_source_ = indexed_by_tag_ = false;
}

void Matcher::grow_index() noexcept {
  forget_index();
  try {
    Chains(std::bit_ceil(std::max(posted_count_, min_chains))).swap(chains_);
    shift_ = 64 - static_cast<unsigned>(std::countr_zero(chains_.size()));
  } catch (const std::bad_alloc&) {
    // A plain scan is slower but gives the same answer.
  }
}

bool Matcher::index_receives() noexcept {
  if (chains_.size() < posted_count_) grow_index();
  if (chains_.empty()) return false;
  // Indexed receives always form the front of the queue.
  auto entry = posted_.end();
  while (entry != posted_.begin() && !static_cast<Receive&>(*std::prev(entry)).chain.is_linked()) --entry;
  for (; entry != posted_.end(); ++entry) {
    auto& receive = static_cast<Receive&>(*entry);
    if (hash_.suits(receive.ignore)) {
      chain(receive.peer, receive.tag).push_back(receive);
      (receive.peer != nullptr ? indexed_by_source_ : indexed_by_tag_) = true;
    } else if (hash_.widen(receive.ignore)) {
      forget_index();
      return false;  // the next search builds it again
    } else {
      wildcards_.push_back(receive);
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
  if (indexed_by_source_) taker.look_in(chain(from, tag));
  if (indexed_by_tag_) taker.look_in(chain(nullptr, tag));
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

void Matcher::trim() noexcept {
  parked.trim();
  parking_depth_ = std::clamp(2 * posted_count_, min_parking_depth, parking_depth_);
  if (chains_.size() > chains_worth_freeing && posted_count_ < chains_.size() / 16) forget_index();
  arrivals.trim();
}

}  // namespace pinion
