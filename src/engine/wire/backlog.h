// Control packets that found no room on their channel, in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "engine/wire/wire.h"

namespace pinion {

class Backlog {
 public:
  // Beyond what a peer that keeps to the protocol can make us queue.
  static constexpr size_t max_bytes = size_t{8} << 20;

  [[nodiscard]] bool empty() const noexcept { return bytes_.empty(); }

  // Where to write a new packet. Null past the limit, or when memory runs out.
  [[nodiscard]] std::byte* push(size_t bytes) noexcept {
    const auto size = static_cast<Size>(bytes);
    const size_t start = bytes_.size();
    if (start - head_ + size > max_bytes) return nullptr;
    if (!try_allocating([&] { bytes_.resize(start + sizeof size + size); })) return nullptr;
    std::memcpy(&bytes_[start], &size, sizeof size);
    return &bytes_[start + sizeof size];
  }

  [[nodiscard]] wire::Bytes front() const noexcept {
    Size size = 0;
    std::memcpy(&size, &bytes_[head_], sizeof size);
    return {&bytes_[head_ + sizeof size], size};
  }

  void pop() noexcept {
    head_ += sizeof(Size) + front().size();
    if (head_ == bytes_.size()) return clear();
    if (head_ < bytes_.size() / 2) return;
    bytes_.erase(bytes_.begin(), bytes_.begin() + static_cast<ptrdiff_t>(head_));
    head_ = 0;
  }

  void clear() noexcept { *this = {}; }

 private:
  using Size = uint32_t;

  std::vector<std::byte> bytes_;
  size_t head_ = 0;
};

}  // namespace pinion
