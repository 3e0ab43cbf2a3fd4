// The last packets of a queue pair, which a session sends again if that breaks. Inline ones are built here.
// Most peers of a large job get a packet now and then, so it starts short, and goes when its queue is idle.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <utility>

namespace pinion::verbs {

template <class Id>
class PacketHistory {
 public:
  static constexpr uint32_t capacity = 64;
  static constexpr uint32_t max_inline_bytes = 128;

  struct Entry {
    alignas(8) std::array<std::byte, max_inline_bytes> data;  // if it is inline
    Id id;
    uint32_t bytes;
  };

  [[nodiscard]] bool has_room() const noexcept { return recorded_ < room_; }
  // False if there is no memory.
  [[nodiscard]] bool grow() noexcept {
    const bool is_first = !entries_;
    std::unique_ptr<Entry[]> longer(new (std::nothrow) Entry[is_first ? first_capacity : capacity]);
    if (!longer) return false;
    std::copy_n(entries_.get(), recorded_, longer.get());
    outgrown_ = std::exchange(entries_, std::move(longer));
    room_ = is_first ? first_capacity : UINT64_MAX;
    return true;
  }
  void forget() noexcept {
    forgotten_ += std::exchange(recorded_, 0);
    room_ = 0;
    entries_.reset();
    outgrown_.reset();
  }

  // Both need has_room().
  [[nodiscard]] Entry& next() noexcept { return entries_[recorded_ % capacity]; }
  void record(Id id, size_t bytes) noexcept {
    Entry& entry = entries_[recorded_++ % capacity];
    entry.id = id;
    entry.bytes = static_cast<uint32_t>(bytes);
  }

  [[nodiscard]] uint64_t total() const noexcept { return forgotten_ + recorded_; }
  [[nodiscard]] size_t size() const noexcept { return std::min<uint64_t>(recorded_, capacity); }
  // The newest has age 0.
  [[nodiscard]] const Entry& at_age(size_t age) const noexcept {
    return entries_[(recorded_ - age - 1) % capacity];
  }

 private:
  static constexpr uint32_t first_capacity = 4;

  std::unique_ptr<Entry[]> entries_;
  std::unique_ptr<Entry[]> outgrown_;  // a batch that has not been posted may still point into it
  uint64_t recorded_ = 0;
  uint64_t room_ = 0;  // at its full length it is a ring, and always has room
  uint64_t forgotten_ = 0;
};

}  // namespace pinion::verbs
