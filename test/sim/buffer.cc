#include "test/sim/buffer.h"
#include "memory/monitor/unmap_log.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>

#include "memory/cache/registration_cache.h"

namespace pinion::sim {
namespace {

constexpr size_t arena_bytes = size_t{64} << 30;
constexpr size_t smallest_block_bytes = 512, page_bytes = 4096, gap_bytes = 32;

bool all_zero(std::span<const std::byte> bytes) {
  return bytes.empty() ||
         (bytes[0] == std::byte{} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

std::span<std::byte> bytes_of(const iovec& piece) {
  return {static_cast<std::byte*>(piece.iov_base), piece.iov_len};
}

void check_free(std::span<const std::byte> block) {
  if (!all_zero(block)) world().violation("a buffer was written after its operation or region had ended");
}

}  // namespace

Payload pattern(uint64_t id, size_t length) {
  // A period that no packet size shares shows a misplaced packet, and copying is quick in any build.
  constexpr size_t period_words = 131;
  Payload bytes(std::max(length, sizeof(uint64_t)) + sizeof(uint64_t));
  size_t filled = 0;
  for (; filled < length && filled < period_words * sizeof id; filled += sizeof id) {
    const uint64_t word = filled == 0 ? id : Random::mix(id * period_words * sizeof id + filled);
    std::memcpy(&bytes[filled], &word, sizeof word);
  }
  for (; filled < length; filled *= 2)
    std::memcpy(&bytes[filled], bytes.data(), std::min(filled, length - filled));
  bytes.resize(length);
  return bytes;
}

Arena::Arena() {
  void* base =
      mmap(nullptr, arena_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  madvise(base, arena_bytes, MADV_HUGEPAGE);
  base_ = static_cast<std::byte*>(base);
}

Arena::~Arena() { munmap(base_, arena_bytes); }

std::span<std::byte> Arena::take(size_t bytes) {
  const size_t alignment = std::min(bytes, page_bytes);
  const size_t start = (used_ + alignment - 1) / alignment * alignment;
  if (bytes > arena_bytes - start) throw std::bad_alloc();
  used_ = start + bytes;
  return {base_ + start, bytes};
}

BufferPool::~BufferPool() {
  check_free_blocks();
  arena_.left_behind.merge(free_);
}

std::span<std::byte> BufferPool::take(size_t bytes) {
  const size_t rounded = bytes > (1U << 20) ? (bytes + page_bytes) / page_bytes * page_bytes
                                            : std::bit_ceil(std::max(bytes, smallest_block_bytes));
  for (FreeBlocks* blocks : {&free_, &arena_.left_behind}) {
    if (const auto entry = blocks->extract(rounded)) {
      check_free(entry.mapped());
      return entry.mapped();
    }
  }
  return arena_.take(rounded);
}

void BufferPool::give_back(std::span<std::byte> block) {
  if (block.size() >= page_bytes && world().random.chance(unmap_chance)) {
    report_unmap(block.data(), block.size());
    world().replace_pages(process_, block.data(), block.size());
  }
  if (reuses_blocks) {
    free_.emplace(block.size(), block);
  } else {
    madvise(block.data(), block.size(), MADV_DONTNEED);
  }
}

void BufferPool::check_free_blocks() const {
  for (const auto& [size, block] : free_) check_free(block);
}

Buffer::Buffer(BufferPool& pool, size_t length, size_t piece_count)
    : pool_(pool), length_(length), block_(pool.take(length + (piece_count + 2) * gap_bytes)) {
  Random& random = world().random;
  std::byte* next = block_.data() + gap_bytes + (random.chance(0.5) ? 0 : random.below(gap_bytes));
  for (size_t left = length; piece_count != 0; --piece_count) {
    const size_t bytes = piece_count == 1 ? left : random.between(0, left);
    pieces_.push_back({next, bytes});
    next += bytes + gap_bytes;
    left -= bytes;
  }
}

Buffer::~Buffer() {
  for (const iovec& piece : pieces_) std::memset(piece.iov_base, 0, piece.iov_len);
  if (!all_zero(block_)) world().violation("a write went outside its buffer");
  pool_.give_back(block_);
}

void Buffer::write(std::span<const std::byte> bytes) {
  for (const iovec& piece : pieces_) {
    const size_t count = std::min(piece.iov_len, bytes.size());
    std::copy_n(bytes.begin(), count, bytes_of(piece).begin());
    bytes = bytes.subspan(count);
  }
}

Payload Buffer::read(size_t length) const {
  Payload bytes;
  for (const iovec& piece : pieces_) {
    const auto part = bytes_of(piece).first(std::min(piece.iov_len, length - bytes.size()));
    bytes.insert(bytes.end(), part.begin(), part.end());
  }
  return bytes;
}

bool Buffer::holds(std::span<const std::byte> bytes) const {
  for (const iovec& piece : pieces_) {
    const size_t count = std::min(piece.iov_len, bytes.size());
    if (count != 0 && std::memcmp(piece.iov_base, bytes.data(), count) != 0) return false;
    if (!all_zero(bytes_of(piece).subspan(count))) return false;
    bytes = bytes.subspan(count);
  }
  return bytes.empty();
}

}  // namespace pinion::sim
