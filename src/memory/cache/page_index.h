// Finds the registration that holds an address in a fixed number of steps, as a page table does. A range that
// fills an upper slot is stored there, so memory use follows the number of ranges and not their size.
#pragma once

#include <array>
#include <cstdint>

#include "memory/cache/pin.h"
#include "memory/range.h"

namespace pinion {

// Ranges are multiples of 4 KiB and do not overlap.
class PageIndex {
 public:
  PageIndex() = default;
  PageIndex(const PageIndex&) = delete;
  PageIndex& operator=(const PageIndex&) = delete;
  ~PageIndex() { erase(all_addresses); }

  // An address beyond address_limit aliases a lower one.
  [[nodiscard]] Registration* find(uintptr_t address) const noexcept {
    Slot slot = root_;
    for (unsigned shift = root_shift; shift > granule_shift; shift -= level_bits) {
      if (!holds_node(slot)) break;
      slot = node_of(slot)->slots[(address >> (shift - level_bits)) % fan_out];
    }
    return registration_of(slot);
  }
  // The lowest one within `range`.
  [[nodiscard]] Registration* first_in(Range range) const noexcept;
  // False, with nothing changed, if there is no memory.
  [[nodiscard]] bool insert(Range range, Registration& registration) noexcept;
  void erase(Range range) noexcept;

 private:
  static constexpr unsigned granule_shift = 12;
  static constexpr unsigned level_bits = 9;
  static constexpr size_t fan_out = size_t{1} << level_bits;
  static constexpr unsigned root_shift = granule_shift + 5 * level_bits;

  using Slot = uintptr_t;  // empty, a Registration, or a Node with the low bit set
  struct Node {
    std::array<Slot, fan_out> slots{};
    size_t used = 0;
  };

  static bool holds_node(Slot slot) noexcept { return (slot & 1) != 0; }
  // NOLINTBEGIN(performance-no-int-to-ptr)
  static Node* node_of(Slot slot) noexcept { return reinterpret_cast<Node*>(slot - 1); }
  static Registration* registration_of(Slot slot) noexcept { return reinterpret_cast<Registration*>(slot); }
  // NOLINTEND(performance-no-int-to-ptr)
  static Slot first_in(Slot slot, unsigned shift, Range range) noexcept;
  static bool assign(Slot& slot, unsigned shift, Range range, Slot value) noexcept;

  Slot root_ = 0;
};

}  // namespace pinion
