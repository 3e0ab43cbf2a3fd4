// Searches and updates the radix tree of pages.
#include "memory/cache/page_index.h"

#include <new>

namespace pinion {
namespace {

// The part of `range` that falls into its first slot of this level.
Range first_piece(Range range, unsigned shift) noexcept {
  return {range.start, std::min(range.end, ((range.start >> shift) + 1) << shift)};
}

}  // namespace

Registration* PageIndex::first_in(Range range) const noexcept {
  return range.start < range.end ? registration_of(first_in(root_, root_shift, range)) : nullptr;
}

bool PageIndex::insert(Range range, Registration& registration) noexcept {
  if (assign(root_, root_shift, range, reinterpret_cast<Slot>(&registration))) return true;
  erase(range);
  return false;
}

void PageIndex::erase(Range range) noexcept { assign(root_, root_shift, range, 0); }

// Below, `slot` spans 2^shift bytes and `range` lies within it.
// NOLINTBEGIN(misc-no-recursion): five levels deep
PageIndex::Slot PageIndex::first_in(Slot slot, unsigned shift, Range range) noexcept {
  if (!holds_node(slot)) return slot;
  shift -= level_bits;
  for (Range piece; range.size() != 0; range.start = piece.end) {
    piece = first_piece(range, shift);
    const Slot child = node_of(slot)->slots[(piece.start >> shift) % fan_out];
    if (const Slot found = child != 0 ? first_in(child, shift, piece) : 0) return found;
  }
  return 0;
}

bool PageIndex::assign(Slot& slot, unsigned shift, Range range, Slot value) noexcept {
  if (!holds_node(slot)) {
    if (value == 0 || range.size() == uintptr_t{1} << shift) {
      slot = value;
      return true;
    }
    const Node* fresh = new (std::nothrow) Node;
    if (fresh == nullptr) return false;
    slot = reinterpret_cast<Slot>(fresh) + 1;
  }
  Node* node = node_of(slot);
  shift -= level_bits;
  bool stored = true;
  for (Range piece; stored && range.size() != 0; range.start = piece.end) {
    piece = first_piece(range, shift);
    Slot& child = node->slots[(piece.start >> shift) % fan_out];
    node->used -= child != 0 ? 1 : 0;
    stored = assign(child, shift, piece, value);
    node->used += child != 0 ? 1 : 0;
  }
  if (node->used == 0) {
    delete node;
    slot = 0;
  }
  return stored;
}
// NOLINTEND(misc-no-recursion)

}  // namespace pinion
