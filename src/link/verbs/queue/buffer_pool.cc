// Mapping and pinning blocks of buffers.
#include "link/verbs/queue/buffer_pool.h"

#include <sys/mman.h>

#include <bit>

#include "base/error.h"
#include "base/os/pages.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion::verbs {

PinnedBlock::PinnedBlock(RegistrationCache& cache, size_t bytes, Access access) : pages_(nullptr, {bytes}) {
  void* pages = map_pages(bytes);
  if (pages == nullptr) throw Error(FI_ENOMEM, fmt::format("cannot map {} bytes of buffers", bytes));
  pages_.reset(static_cast<std::byte*>(pages));
  // A child has no use for them, and on old kernels copy-on-write would part us from the pinned pages.
  madvise(pages, bytes, MADV_DONTFORK);
  if (const int status = cache.register_queue(pages, bytes, access, pin_)) {
    throw PinRefused(-status, fmt::format("cannot pin {} bytes of buffers on {}: {}", bytes, host_name(),
                                          error_text(-status)));
  }
}

void PinnedBlock::Unmap::operator()(std::byte* pages) const noexcept { unmap_pages(pages, bytes); }

BufferPool::BufferPool(RegistrationCache& cache, uint32_t buffer_bytes, uint32_t count)
    : cache_(cache), buffer_bytes_(buffer_bytes) {
  add_block(count);
}

void BufferPool::add_block(uint32_t count) {
  const size_t capacity = std::bit_ceil(buffers_.size() + count);
  buffers_.reserve(capacity);
  free_.reserve(capacity);
  const PinnedBlock& block = blocks_.emplace_back(cache_, size_t{count} * buffer_bytes_, Access::local_write);
  for (size_t i = 0; i < count; ++i) {
    free_.push_back(size());
    buffers_.push_back({block.data() + i * buffer_bytes_, block.keys().lkey});
  }
}

bool BufferPool::grow(uint32_t count) noexcept {
  try {
    add_block(count);
    return true;
  } catch (const std::exception& error) {
    PINION_INFO("{}", error.what());
    return false;
  }
}

}  // namespace pinion::verbs
