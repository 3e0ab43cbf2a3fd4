// Turns reads and writes of application memory into work requests on one send queue, by pinning or copying.
#pragma once

#include "link/verbs/queue/send_queue.h"

namespace pinion::verbs {

// Whether the application's own registration, if it gave one, serves for this range.
inline bool covers(const Pin* hint, const void* address, size_t length, Access access) noexcept {
  return hint != nullptr && *hint && hint->covered_from(address, access) >= length;
}

inline bool is_device_memory(const Pin* hint) noexcept {
  return hint != nullptr && hint->device() != nullptr;
}

struct Transfer {
  std::span<const iovec> local;
  Access access;  // what the adapter does to `local`: local_write for a read, local_read for a write
  RemoteBuffer remote;
  bool whole;  // it must be one work request
  const Pin* hint;
  uint64_t token;
  size_t most_bytes = SIZE_MAX;
};

class Transfers {
 public:
  // The application's own registrations are of the home rail, so only that `takes_hints`.
  Transfers(SendQueue& sends, const BufferPool& buffers, RegistrationCache& cache, const DeviceLimits& device,
            bool takes_hints) noexcept
      : sends_(sends), buffers_(buffers), cache_(cache), device_(device), takes_hints_(takes_hints) {}

  [[nodiscard]] bool takes_hints() const noexcept { return takes_hints_; }

  // Both start a prefix, and return as Channel::rma_write does. The first copies what is small or cannot be
  // pinned.
  [[nodiscard]] ssize_t start(Transfer transfer) noexcept;
  [[nodiscard]] ssize_t start_pinned(const Transfer& transfer) noexcept;
  // Gives back what a finished request held. With `deliver`, a read that was copied reaches its destination
  // first.
  void finish(Work& work, bool deliver) noexcept;

 private:
  int pin_piece(const Transfer& transfer, const iovec& piece, Pin& pin) noexcept;
  ssize_t pin_pieces(const Transfer& transfer, Work& work, Pieces& pieces) noexcept;
  ssize_t start_copied(const Transfer& transfer, size_t bytes) noexcept;

  SendQueue& sends_;
  const BufferPool& buffers_;
  RegistrationCache& cache_;
  const DeviceLimits& device_;
  const bool takes_hints_;
  uint32_t copy_run_bytes_ = 0;  // to be copied before pinning is tried again
  bool awaits_pins_ = false;     // the next transfer waits for an earlier one to release its pins
};

}  // namespace pinion::verbs
