// The link's completion queue, and the completions that had to be read before a poll could handle them.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "device/device.h"

namespace pinion::verbs {

class CqPoller {
 public:
  // `observer` hears if the queue fails. Throws Error.
  CqPoller(Device& device, uint32_t entries, DeviceObserver& observer);

  [[nodiscard]] ibv_cq* handle() const noexcept { return cq_.get(); }
  [[nodiscard]] int event_fd() const noexcept { return channel_->fd; }

  // Replaces the batch by the next few completions, in order.
  void next_batch() noexcept {
    batch_size_ = has_read_ahead_ ? take_read_ahead() : read(batch_.data(), max_batch);
  }
  [[nodiscard]] int batch_size() const noexcept { return batch_size_; }
  const ibv_wc& operator[](int index) const noexcept { return batch_[index]; }
  // Whether nothing was left behind the last batch.
  [[nodiscard]] bool was_emptied() const noexcept { return batch_size_ < max_batch && !has_read_ahead_; }

  // Reads completions and keeps them for later batches. False if there were none.
  bool read_ahead() noexcept;
  // Looks through the last batch and all that has been read ahead.
  [[nodiscard]] bool has_seen(auto matches) const noexcept {
    return std::ranges::any_of(std::span(batch_).first(batch_size_), matches) ||
           std::ranges::any_of(read_ahead_, matches);
  }
  [[nodiscard]] bool has_waiting() noexcept { return !read_ahead_.empty() || read_ahead(); }

  // Makes the next completion, or the next solicited or failed one, signal event_fd().
  void arm(bool solicited_only) noexcept;
  // Empties event_fd(). Returns whether it held an event, and otherwise sets errno. Safe beside a poll.
  bool take_events() noexcept;

 private:
  static constexpr int max_batch = 16;

  int read(ibv_wc* into, int room) noexcept {
    const int count = ibv_poll_cq(cq_.get(), room, into);
    if (count >= 0) [[likely]]
      return count;
    observer_.on_fatal("its completion queue cannot be read");
    return 0;
  }
  [[gnu::cold]] int take_read_ahead() noexcept;

  DeviceObserver& observer_;
  CompChannelHandle channel_;
  CqHandle cq_;
  std::vector<ibv_wc> read_ahead_;  // has room for one batch at least
  int batch_size_ = 0;
  bool has_read_ahead_ = false;  // cheaper to test than the vector
  std::array<ibv_wc, max_batch> batch_{};
};

}  // namespace pinion::verbs
