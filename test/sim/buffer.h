// Application buffers that show when they are written out of bounds or out of turn.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "test/sim/fake/world.h"

namespace pinion::sim {

using Payload = std::vector<std::byte>;
using FreeBlocks = std::multimap<size_t, std::span<std::byte>>;  // by size

// The contents of operation `id`, which begin with the id itself.
Payload pattern(uint64_t id, size_t length);

// Address space for a whole cluster. Its layout depends on the seed alone, and so do cache hits.
class Arena {
 public:
  Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  std::span<std::byte> take(size_t bytes);

  FreeBlocks left_behind;  // by processes that have ended

 private:
  std::byte* base_;
  size_t used_ = 0;
};

// One process's blocks. A free block is all zeros, which is checked when it is used again.
class BufferPool {
 public:
  BufferPool(Arena& arena, Process& process) : arena_(arena), process_(process) {}
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  std::span<std::byte> take(size_t bytes);
  void give_back(std::span<std::byte> block);
  void check_free_blocks() const;

  bool reuses_blocks = true;  // if not, blocks must be whole pages
  double unmap_chance = 0;    // that a block's pages are replaced when it is given back

 private:
  Arena& arena_;
  Process& process_;
  FreeBlocks free_;
};

// Zeros at first, at a random alignment, in pieces with gaps between them.
class Buffer {
 public:
  Buffer(BufferPool& pool, size_t length, size_t piece_count = 1);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  // Checks that nothing was written outside the pieces.
  ~Buffer();

  [[nodiscard]] std::span<const iovec> pieces() const { return pieces_; }
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(pieces_[0].iov_base); }
  [[nodiscard]] size_t size() const { return length_; }
  void write(std::span<const std::byte> bytes);
  [[nodiscard]] Payload read(size_t length) const;
  // Whether it holds `bytes`, and zeros after them.
  [[nodiscard]] bool holds(std::span<const std::byte> bytes) const;

 private:
  BufferPool& pool_;
  size_t length_;
  std::span<std::byte> block_;
  std::vector<iovec> pieces_;
};

}  // namespace pinion::sim
