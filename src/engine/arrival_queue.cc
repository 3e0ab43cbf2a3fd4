#include "engine/arrival_queue.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace pinion {
namespace {

constexpr size_t min_rings = 1024;
constexpr size_t rings_for_each_message = 2;
constexpr size_t rings_worth_freeing = 65536;
constexpr size_t rings_too_many_for_each = 64;

}  // namespace

// These two treat a ring of one like any other, since a branch on that would often be mispredicted.
inline void ArrivalQueue::append(BlockName& ring, Hook hook, BlockName name,
                                 Arrival& arrival) const noexcept {
  (arrival.*hook).older = name;
  ring = ring != no_block ? ring : name;
  const BlockName newest = std::exchange((at(ring).*hook).older, name);
  arrival.*hook = {.older = newest, .newer = ring};
  (at(newest).*hook).newer = name;
}

inline void ArrivalQueue::unlink(BlockName& ring, Hook hook, BlockName name,
                                 Arrival& arrival) const noexcept {
  const auto [older, newer] = arrival.*hook;
  (at(older).*hook).newer = newer;
  (at(newer).*hook).older = older;
  const BlockName successor = newer != name ? newer : no_block;
  ring = ring != name ? ring : successor;
}

[[gnu::flatten]] void ArrivalQueue::add(Arrival& arrival) noexcept {
  append(oldest_, &Arrival::queue, SlabHeap::name_of(&arrival), arrival);
  ++count_;
}

void ArrivalQueue::remove(Arrival& arrival) noexcept {
  const BlockName name = SlabHeap::name_of(&arrival);
  if (arrival.by_tag.is_linked())
    unlink(by_tag_.ring(hash_(nullptr, arrival.tag)), &Arrival::by_tag, name, arrival);
  if (arrival.by_source.is_linked()) {
    unlink(by_source_.ring(hash_(arrival.peer, arrival.tag)), &Arrival::by_source, name, arrival);
  }
  unlink(oldest_, &Arrival::queue, name, arrival);
  // Here too, since a program that has drained its backlog may not poll again for a long time.
  if (--count_ == rings_worth_freeing / rings_too_many_for_each) trim();
}

inline Arrival* ArrivalQueue::first_taken(BlockName ring, Hook hook,
                                          const Selector& selector) const noexcept {
  if (ring == no_block) return nullptr;
  BlockName name = ring;
  do {
    Arrival& arrival = at(name);
    if (selector.takes(arrival.peer, arrival.tag)) return &arrival;
    name = (arrival.*hook).newer;
  } while (name != ring);
  return nullptr;
}

[[gnu::flatten]] Arrival* ArrivalQueue::search(const Selector& selector) noexcept {
  if (!hash_.suits(selector.ignore)) [[unlikely]] {
    if (!hash_.widen(selector.ignore)) return first_taken(oldest_, &Arrival::queue, selector);
    forget(by_tag_, &Arrival::by_tag);
    forget(by_source_, &Arrival::by_source);
  }
  return selector.peer == nullptr ? search_index(by_tag_, &Arrival::by_tag, selector)
                                  : search_index(by_source_, &Arrival::by_source, selector);
}

inline Arrival* ArrivalQueue::search_index(Index& index, Hook hook, const Selector& selector) noexcept {
  if (index.rings.size() < count_ * rings_for_each_message) [[unlikely]] {
    grow(index, hook);
    if (index.rings.empty()) return first_taken(oldest_, &Arrival::queue, selector);
  }
  // Indexed messages always form the front of the queue.
  BlockName name = oldest_;
  size_t missing = 0;
  for (; missing < count_ && !(at(at(name).queue.older).*hook).is_linked(); ++missing)
    name = at(name).queue.older;
  for (; missing != 0; --missing) {
    Arrival& arrival = at(name);
    append(index.ring(hash_(selector.peer == nullptr ? nullptr : arrival.peer, arrival.tag)), hook, name,
           arrival);
    name = arrival.queue.newer;
  }
  return first_taken(index.ring(hash_(selector.peer, selector.tag)), hook, selector);
}

[[gnu::noinline]] void ArrivalQueue::grow(Index& index, Hook hook) noexcept {
  try {
    decltype(index.rings) rings(std::bit_ceil(std::max(count_ * rings_for_each_message, min_rings)),
                                no_block);
    forget(index, hook);
    index.shift = 64 - static_cast<unsigned>(std::countr_zero(rings.size()));
    index.rings = std::move(rings);
  } catch (const std::bad_alloc&) {
    // Longer rings, or a plain scan, are slower but give the same answer.
  }
}

[[gnu::noinline]] void ArrivalQueue::forget(Index& index, Hook hook) noexcept {
  for (BlockName name = oldest_; name != no_block && (at(name).*hook).is_linked();
       name = at(name).queue.newer) {
    at(name).*hook = {};
  }
  index = {};
}

void ArrivalQueue::trim() noexcept {
  const size_t most_rings = std::max(rings_worth_freeing, count_ * rings_too_many_for_each);
  if (by_tag_.rings.size() > most_rings) forget(by_tag_, &Arrival::by_tag);
  if (by_source_.rings.size() > most_rings) forget(by_source_, &Arrival::by_source);
}

}  // namespace pinion
