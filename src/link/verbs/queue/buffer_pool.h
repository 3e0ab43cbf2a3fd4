// The link's own registered memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/error.h"
#include "memory/cache/registration_cache.h"

namespace pinion::verbs {

// The cache has already evicted what it could, and reported the cause.
class PinRefused : public Error {
 public:
  using Error::Error;
};

class PinnedBlock {
 public:
  // Throws PinRefused or Error.
  PinnedBlock(RegistrationCache& cache, size_t bytes, Access access);

  [[nodiscard]] std::byte* data() const noexcept { return pages_.get(); }
  [[nodiscard]] const MemoryKeys& keys() const noexcept { return pin_.keys(); }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* pages) const noexcept;
  };

  std::unique_ptr<std::byte, Unmap> pages_;
  Pin pin_;
};

struct Buffer {
  std::byte* data;
  uint32_t lkey;
};

// Buffers of one size, named by slot.
class BufferPool {
 public:
  // Throws Error.
  BufferPool(RegistrationCache& cache, uint32_t buffer_bytes, uint32_t count);

  [[nodiscard]] bool grow(uint32_t count) noexcept;
  [[nodiscard]] uint32_t buffer_bytes() const noexcept { return buffer_bytes_; }
  [[nodiscard]] uint32_t size() const noexcept { return static_cast<uint32_t>(buffers_.size()); }
  [[nodiscard]] uint32_t free() const noexcept { return static_cast<uint32_t>(free_.size()); }
  const Buffer& operator[](uint32_t slot) const noexcept { return buffers_[slot]; }

  // One must be free.
  uint32_t take() noexcept {
    const uint32_t slot = free_.back();
    free_.pop_back();
    return slot;
  }
  void give_back(uint32_t slot) noexcept { free_.push_back(slot); }

 private:
  void add_block(uint32_t count);

  RegistrationCache& cache_;
  uint32_t buffer_bytes_;
  std::vector<PinnedBlock> blocks_;
  std::vector<Buffer> buffers_;
  std::vector<uint32_t> free_;  // has room for every slot
};

}  // namespace pinion::verbs
