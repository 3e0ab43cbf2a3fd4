// Blocks of any size up to a limit, rounded up by an eighth at most. Empty slabs go back to the kernel at
// once, bar a few.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/containers/list.h"
#include "base/stat.h"

namespace pinion {

// A pointer to a block in half the space.
using BlockName = uint32_t;
inline constexpr BlockName no_block = 0;

class SlabHeap {
 public:
  static constexpr size_t max_block_bytes = size_t{256} << 10;
  static constexpr size_t max_bytes = size_t{64} << 30;  // of all slabs: what a name can reach

  explicit SlabHeap(PoolStats& stats) noexcept : stats_(stats) {}
  SlabHeap(const SlabHeap&) = delete;
  SlabHeap& operator=(const SlabHeap&) = delete;
  // Frees the blocks that are still out too.
  ~SlabHeap();

  // Aligned to 16 bytes. Null when memory runs out or a limit is passed.
  [[nodiscard]] void* allocate(size_t bytes) noexcept;
  void release(void* block) noexcept;

  static BlockName name_of(void* block) noexcept {
    return slab_of(block).number << offset_bits | static_cast<BlockName>(offset_of(block) / alignment);
  }
  [[nodiscard]] void* named(BlockName name) const noexcept {
    return reinterpret_cast<std::byte*>(numbered_[name >> offset_bits]) +
           name % (1U << offset_bits) * alignment;
  }

 private:
  struct FreeBlock {
    FreeBlock* next;
  };
  // At the start of its own aligned memory, so a block's address finds it.
  struct alignas(64) Slab {
    ListHook hook;
    FreeBlock* free = nullptr;
    size_t size_class = 0;
    size_t block_bytes = 0;
    size_t live = 0;
    size_t carved_bytes = 0;
    size_t touched_bytes = 0;  // only these cost memory
    uint32_t number = 0;
  };
  using SlabList = List<Slab, &Slab::hook>;

  static constexpr size_t alignment = 16;
  static constexpr unsigned offset_bits = 16;
  static constexpr size_t slab_bytes = alignment << offset_bits;
  static constexpr size_t max_slabs = max_bytes / slab_bytes;
  static_assert(max_slabs == size_t{1} << (32 - offset_bits));
  static constexpr size_t size_classes = 96;
  static constexpr size_t max_spare_slabs = 4;

  static size_t offset_of(void* block) noexcept { return reinterpret_cast<uintptr_t>(block) % slab_bytes; }
  static Slab& slab_of(void* block) noexcept {
    return *reinterpret_cast<Slab*>(static_cast<std::byte*>(block) - offset_of(block));
  }

  Slab* map_slab() noexcept;
  Slab* add_slab(size_t size_class, size_t block_bytes) noexcept;
  void unmap(Slab& slab) noexcept;

  PoolStats& stats_;
  std::vector<Slab*> numbered_;
  size_t first_gap_ = 0;
  std::array<SlabList, size_classes> with_room_;
  SlabList full_;
  SlabList spare_;
  size_t spare_count_ = 0;
};

}  // namespace pinion
