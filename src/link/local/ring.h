// The two ends of a ring. An entry announces itself by its stamp, so a small packet moves one cache line
// and no index.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "base/prefetch.h"
#include "link/local/layout.h"

namespace pinion::local {

class RingWriter {
 public:
  RingWriter() = default;
  explicit RingWriter(Ring& ring) noexcept : ring_(&ring) {}

  // Whether an entry of `lines` fits, as far as the last look at the reader showed.
  [[nodiscard]] bool fits(uint32_t lines) const noexcept { return lines <= room_; }
  // Gives up the rest of the ring if the entry is too long for it. True if the reader has to see that.
  [[nodiscard]] bool wrap_for(uint32_t lines) noexcept {
    const uint32_t rest = ring_lines - offset_;
    if (lines <= rest || room_ < rest) return false;
    publish(rest, 0, EntryHeader::wrap);
    return true;
  }
  [[nodiscard]] std::byte* packet() const noexcept {
    return reinterpret_cast<std::byte*>(&ring_->lines[offset_]) + sizeof(EntryHeader);
  }

  // The header follows the packet with as few stores between them as can be, or the polling reader would take
  // the line away in the middle.
  void publish(uint32_t lines, size_t bytes, uint16_t place) noexcept {
    const size_t first = offset_;
    const uint32_t position = position_;
    if (holds_payload_[first + lines]) [[unlikely]]
      erase_false_stamp(first + lines, position + lines);
    ring_->lines[first].header.store({stamp_at(position), static_cast<uint16_t>(bytes), place},
                                     std::memory_order_release);
    holds_payload_[first] = false;
    if (lines > 1) std::fill_n(&holds_payload_[first + 1], lines - 1, true);
    position_ = position + lines;
    offset_ += lines;
    room_ -= lines;
    if (room_ == 0) [[unlikely]]
      measure_room();
  }

  // Takes a free line out of the reader's cache ahead of its use.
  void prefetch_line(uint32_t ahead) const noexcept {
    if (ahead < room_) prefetch_to_write(&ring_->lines[offset_ + ahead]);
  }
  void prefetch_lines(uint32_t begin, uint32_t end) const noexcept {
    for (uint32_t ahead = begin; ahead < end; ++ahead) prefetch_line(ahead);
  }

  // Where the reader was at the last look.
  [[nodiscard]] uint32_t consumed() const noexcept { return consumed_; }
  [[nodiscard]] bool reader_moved_from(uint32_t consumed) const noexcept {
    return ring_->consumed.load() != consumed;
  }
  // False if the reader claims a position that it cannot have.
  [[nodiscard]] bool refresh_consumed() noexcept {
    const uint32_t consumed = ring_->consumed.load(std::memory_order_acquire);
    if (consumed - consumed_ > position_ - consumed_) return false;
    consumed_ = consumed;
    measure_room();
    return true;
  }
  [[nodiscard]] uint32_t position() const noexcept { return position_; }
  [[nodiscard]] bool was_consumed(uint32_t entry_position) const noexcept {
    return static_cast<int32_t>(consumed_ - entry_position) > 0;
  }

 private:
  void measure_room() noexcept {
    if (offset_ == ring_lines) offset_ = 0;
    room_ = std::min(ring_lines - offset_, ring_lines - (position_ - consumed_));
  }
  // The reader looks at this line next, and old payload there might read as the stamp that it expects.
  // Writing only then keeps the line in the reader's cache.
  void erase_false_stamp(size_t offset, uint32_t position) noexcept {
    std::atomic<EntryHeader>& header = ring_->lines[offset].header;
    if (header.load(std::memory_order_relaxed).stamp == stamp_at(position)) {
      header.store({}, std::memory_order_relaxed);
    }
  }

  Ring* ring_ = nullptr;
  uint32_t position_ = 0;       // lines written, modulo 2^32
  uint32_t offset_ = 0;         // the next line
  uint32_t room_ = ring_lines;  // free lines from offset_ to the end of the ring at most
  uint32_t consumed_ = 0;       // the reader's position at the last look
  // Lines whose first bytes are not a header. The extra one stands for line 0, which always has a header.
  std::array<bool, ring_lines + 1> holds_payload_{};
};

class RingReader {
 public:
  enum class Found : uint8_t { nothing, packet, wrap, garbage };

  RingReader() = default;
  RingReader(Ring& ring, std::span<const Block, pool_blocks> pool) noexcept
      : line_(ring.lines.data()), end_(line_ + ring_lines), ring_(&ring), pool_(pool.data()) {}

  [[nodiscard]] bool has_entry() const noexcept {
    return line_->header.load(std::memory_order_relaxed).stamp == stamp_at(position_);
  }

  // Steps over the next entry. Whatever the ring holds, `packet` lies within the ring or the pool; it stays
  // in place until release().
  [[nodiscard]] Found next(std::span<const std::byte>& packet) noexcept {
    const EntryHeader header = line_->header.load(std::memory_order_acquire);
    if (header.stamp != stamp_at(position_)) return Found::nothing;
    if (header.bytes > max_packet_bytes) return Found::garbage;
    if (header.place == EntryHeader::in_ring) {
      const uint32_t lines = lines_for(header.bytes);
      if (lines > lines_left()) return Found::garbage;
      packet = {reinterpret_cast<const std::byte*>(line_) + sizeof(EntryHeader), header.bytes};
      advance(lines);
      return Found::packet;
    }
    if (header.place < pool_blocks) {
      packet = {&pool_[header.place].bytes[offset_in_block(header.bytes)], header.bytes};
      advance(1);
      return Found::packet;
    }
    if (header.place != EntryHeader::wrap || lines_left() == ring_lines) return Found::garbage;
    advance(lines_left());
    return Found::wrap;
  }
  // The same, after has_entry(), if that entry is a packet of one line.
  [[nodiscard]] bool take_one_line(std::span<const std::byte>& packet) noexcept {
    const EntryHeader header = line_->header.load(std::memory_order_acquire);
    if (header.place != EntryHeader::in_ring || header.bytes > line_->rest.size()) return false;
    packet = {line_->rest.data(), header.bytes};
    advance(1);
    return true;
  }

  // Only for a line that the writer has finished: it would otherwise have to fetch that line again.
  void prefetch_line(uint32_t ahead) const noexcept {
    __builtin_prefetch(ahead < lines_left() ? line_ + ahead : line_ - (ring_lines - ahead));
  }

  // Gives the entries read so far back to the writer.
  void release() noexcept { ring_->consumed.store(position_, std::memory_order_release); }

 private:
  [[nodiscard]] uint32_t lines_left() const noexcept { return static_cast<uint32_t>(end_ - line_); }
  void advance(uint32_t lines) noexcept {
    position_ += lines;
    line_ += lines;
    if (line_ == end_) [[unlikely]]
      line_ = ring_->lines.data();
  }

  const RingLine* line_ = nullptr;  // the next one
  const RingLine* end_ = nullptr;
  uint32_t position_ = 0;  // lines read, modulo 2^32
  Ring* ring_ = nullptr;
  const Block* pool_ = nullptr;
};

}  // namespace pinion::local
