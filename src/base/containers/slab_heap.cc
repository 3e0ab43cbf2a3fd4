#include "base/containers/slab_heap.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/os/pages.h"

namespace pinion {
namespace {

struct SizeClass {
  size_t index;
  size_t bytes;
};

// Steps of 16 bytes up to 256, then eight steps to each doubling.
constexpr SizeClass size_class_of(size_t bytes) noexcept {
  const size_t last_byte = std::max<size_t>(bytes, 1) - 1;
  const size_t shift = std::bit_width(last_byte | 255) - 4;
  const size_t step = last_byte >> shift;
  return {(shift - 4) * 8 + step, (step + 1) << shift};
}

static_assert(size_class_of(256).index == 15 && size_class_of(257).index == 16);
static_assert(size_class_of(4097).bytes == 4608);

std::byte* map_aligned(size_t bytes) noexcept {
  auto* mapping = static_cast<std::byte*>(map_pages(2 * bytes));
  if (mapping == nullptr) return nullptr;
  const size_t lead = bytes - reinterpret_cast<uintptr_t>(mapping) % bytes;
  unmap_pages(mapping, lead);
  if (lead != bytes) unmap_pages(mapping + lead + bytes, bytes - lead);
  return mapping + lead;
}

}  // namespace

SlabHeap::~SlabHeap() {
  for (SlabList& slabs : with_room_) full_.splice(full_.end(), slabs);
  full_.splice(full_.end(), spare_);
  full_.clear_and_dispose([this](Slab* slab) { unmap(*slab); });
}

void* SlabHeap::allocate(size_t bytes) noexcept {
  static_assert(size_class_of(max_block_bytes).index < size_classes);
  if (bytes > max_block_bytes) return nullptr;
  const SizeClass size = size_class_of(bytes);
  SlabList& slabs = with_room_[size.index];
  Slab* slab = slabs.empty() ? add_slab(size.index, size.bytes) : &slabs.front();
  if (slab == nullptr) return nullptr;

  void* block = slab->free;
  if (block != nullptr) {
    unpoison(block, size.bytes);
    slab->free = slab->free->next;
  } else {
    block = reinterpret_cast<std::byte*>(slab) + slab->carved_bytes;
    unpoison(block, size.bytes);
    slab->carved_bytes += size.bytes;
    if (slab->carved_bytes > slab->touched_bytes) {
      stats_.add_mapped(slab->carved_bytes - slab->touched_bytes);
      slab->touched_bytes = slab->carved_bytes;
    }
  }
  ++slab->live;
  stats_.in_use_bytes.add(size.bytes);
  if (slab->free == nullptr && slab->carved_bytes + size.bytes > slab_bytes) {
    slab->hook.unlink();
    full_.push_back(*slab);
  }
  return block;
}

void SlabHeap::release(void* block) noexcept {
  Slab& slab = slab_of(block);
  stats_.in_use_bytes.sub(slab.block_bytes);
  const bool may_be_full = slab.free == nullptr;
  slab.free = new (block) FreeBlock{slab.free};
  poison(block, slab.block_bytes);
  if (--slab.live != 0) {
    if (!may_be_full) return;
    slab.hook.unlink();
    with_room_[slab.size_class].push_back(slab);
    return;
  }
  slab.hook.unlink();
  if (spare_count_ == max_spare_slabs) return unmap(slab);
  ++spare_count_;
  spare_.push_front(slab);
}

SlabHeap::Slab* SlabHeap::add_slab(size_t size_class, size_t block_bytes) noexcept {
  Slab* slab = nullptr;
  if (spare_count_ != 0) {
    slab = &spare_.front();
    spare_.pop_front();
    --spare_count_;
  } else {
    std::byte* memory = map_aligned(slab_bytes);
    if (memory == nullptr) return nullptr;
    slab = new (memory) Slab;
  }
  slab->free = nullptr;
  slab->size_class = size_class;
  slab->block_bytes = block_bytes;
  slab->carved_bytes = sizeof(Slab);
  with_room_[size_class].push_front(*slab);
  return slab;
}

void SlabHeap::unmap(Slab& slab) noexcept {
  stats_.mapped_bytes.sub(slab.touched_bytes);
  unmap_pages(&slab, slab_bytes);
}

}  // namespace pinion
