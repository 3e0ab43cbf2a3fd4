#include "engine/parked_receives.h"

#include <algorithm>

#include "base/os/pages.h"

namespace pinion {
namespace {

constexpr size_t min_capacity = 1024;
constexpr unsigned scans_before_index = 4;

}  // namespace

// Whether a receive may be added to a table that is empty or paused.
bool ParkedReceives::open(uint64_t ignore) noexcept {
  if (count_ != 0 && --pause_ != 0) return false;
  forget_contexts();
  if (count_ != 0) return true;
  ignore_ = ignore;
  has_directed_ = has_undirected_ = false;
  return table_.capacity != 0 || resize(min_capacity);
}

void ParkedReceives::reserve(size_t count) noexcept {
  if (pause_ == 0 && 2 * count > capacity()) resize(std::max(min_capacity, std::bit_ceil(2 * count)));
}

// Changes nothing if there is no memory, or if a group of a smaller table would overflow.
bool ParkedReceives::resize(size_t capacity) noexcept {
  Table table{.capacity = capacity, .shift = 56 - static_cast<unsigned>(std::countr_zero(capacity))};
  table.slots = static_cast<ParkedReceive*>(map_pages(table.bytes()));
  if (table.slots == nullptr) return false;
  table.marks = reinterpret_cast<Mark*>(table.slots + capacity);
  memory_.add_mapped(table.bytes());

  bool fits = true;
  for_each([&](const ParkedReceive& receive) {
    ParkedReceive* place = table.occupy(hash_of(receive.peer, receive.tag & ~ignore_));
    fits = fits && place != nullptr;
    if (fits) *place = receive;
  });
  if (fits) {
    std::swap(table, table_);
    trim_below_ = capacity / 16;
    forget_contexts();
  }
  unmap(table);
  return fits;
}

void ParkedReceives::unmap(Table& table) noexcept {
  if (table.capacity == 0) return;
  unmap_pages(table.slots, table.bytes());
  memory_.mapped_bytes.sub(table.bytes());
  table = {};
}

void ParkedReceives::trim() noexcept {
  if (count_ == 0) {
    forget_contexts();
    has_directed_ = has_undirected_ = false;
    unmap(table_);
  } else if (capacity() > min_capacity && count_ < trim_below_) {
    if (!resize(std::max(min_capacity, std::bit_ceil(4 * count_)))) trim_below_ = count_ / 2;
  }
}

ParkedReceive* ParkedReceives::find_to_cancel(const void* context) noexcept {
  if (count_ == 0) return nullptr;
  if (pause_ == 0 && (++scans_ <= scans_before_index || !index_contexts())) {
    ParkedReceive* found = nullptr;
    for_each([&](ParkedReceive& receive) {
      if (receive.context == context) found = &receive;
    });
    return found;
  }
  // The index still lists receives that have matched, but nothing has taken their places.
  for (auto entry = by_context_.find(context); entry != by_context_.end() && entry->first == context;) {
    ParkedReceive* receive = entry->second;
    entry = by_context_.erase(entry);
    if (table_.marks[receive - table_.slots] != Mark::free) return receive;
  }
  return nullptr;
}

bool ParkedReceives::index_contexts() noexcept {
  try {
    by_context_.reserve(count_);
    for_each([this](ParkedReceive& receive) { by_context_.emplace(receive.context, &receive); });
  } catch (const std::bad_alloc&) {
    forget_contexts();
    return false;
  }
  pause_ = capacity() / 2;  // which pays for the scans
  return true;
}

void ParkedReceives::forget_contexts() noexcept {
  decltype(by_context_)().swap(by_context_);
  pause_ = 0;
  scans_ = 0;
}

}  // namespace pinion
