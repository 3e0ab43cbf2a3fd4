// Blocks of any size up to a limit, rounded up by an eighth at most. Empty slabs go back to the kernel at
// once, bar a few.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/containers/list.h"
#include "base/stat.h"

namespace pinion {

class SlabHeap {
 public:
  static constexpr size_t max_block_bytes = size_t{256} << 10;

  explicit SlabHeap(PoolStats& stats) noexcept : stats_(stats) {}
  SlabHeap(const SlabHeap&) = delete;
  SlabHeap& operator=(const SlabHeap&) = delete;
  // Frees the blocks that are still out too.
  ~SlabHeap();

  // Aligned to 16 bytes. Null when memory runs out, or above max_block_bytes.
  [[nodiscard]] void* allocate(size_t bytes) noexcept;
  void release(void* block) noexcept;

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
  };
  using SlabList = List<Slab, &Slab::hook>;

  static constexpr size_t slab_bytes = size_t{1} << 20;
  static constexpr size_t size_classes = 96;
  static constexpr size_t max_spare_slabs = 4;

  static size_t offset_of(void* block) noexcept { return reinterpret_cast<uintptr_t>(block) % slab_bytes; }
  static Slab& slab_of(void* block) noexcept {
    return *reinterpret_cast<Slab*>(static_cast<std::byte*>(block) - offset_of(block));
  }

  Slab* add_slab(size_t size_class, size_t block_bytes) noexcept;
  void unmap(Slab& slab) noexcept;

  PoolStats& stats_;
  std::array<SlabList, size_classes> with_room_;
  SlabList full_;
  SlabList spare_;
  size_t spare_count_ = 0;
};

}  // namespace pinion
