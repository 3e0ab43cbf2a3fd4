// How much the process may pin. Like the kernel, it counts whole pages for each registration. Thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>

namespace pinion {

enum class Purpose : uint8_t {
  transfer,     // made by the cache, and bounded by its size
  application,  // asked for by the application, which decides how long it lasts
  queue         // a link's own buffers
};

inline constexpr size_t no_limit = SIZE_MAX;

// RLIMIT_MEMLOCK as the kernel will apply it: no_limit with CAP_IPC_LOCK.
size_t memlock_limit() noexcept;

class PinBudget {
 public:
  // Without a size, the cache gets the process's share of RAM. The latest call wins.
  void configure(std::optional<size_t> cache_max_bytes) noexcept;
  void reread_memlock() noexcept;

  [[nodiscard]] bool try_charge(size_t bytes, Purpose purpose) noexcept;
  // Called once a registration has succeeded, so that one which fails does not count towards the peak.
  void note_peak() noexcept;
  void refund(size_t bytes, Purpose purpose) noexcept;
  // Around the deregistration of a transfer's bytes, during which they are charged but cannot be evicted.
  void begin_leaving(size_t bytes) noexcept { leaving_bytes_ += bytes; }
  void end_leaving(size_t bytes) noexcept { leaving_bytes_ -= bytes; }
  // Whether the charge would succeed once those have left.
  [[nodiscard]] bool will_fit(size_t bytes, Purpose purpose) const noexcept;
  // The kernel or the adapter refused what the budget allowed. Other processes share the adapter, so for a
  // while the cache stays well below what it holds now.
  void back_off() noexcept;

  // The most that could be charged if no transfer held anything.
  [[nodiscard]] size_t room_for(Purpose purpose) const noexcept;
  // Whether the memlock limit, rather than the cache's size, is what refuses this charge.
  [[nodiscard]] bool memlock_refuses(size_t bytes, Purpose purpose) const noexcept;
  // See RegistrationCache.
  [[nodiscard]] size_t queue_allowance() const noexcept;

 private:
  [[nodiscard]] size_t memlock_room(Purpose purpose) const noexcept;
  [[nodiscard]] size_t room(Purpose purpose) const noexcept;
  size_t& charged(Purpose purpose) noexcept;
  void publish() const noexcept;

  std::atomic<size_t> leaving_bytes_{0};
  mutable std::mutex mutex_;
  size_t memlock_bytes_ = no_limit;
  size_t cache_max_bytes_ = no_limit;
  size_t backed_off_bytes_ = no_limit;
  uint64_t backed_off_until_ns_ = 0;
  size_t transfer_bytes_ = 0;
  size_t application_bytes_ = 0;
  size_t queue_bytes_ = 0;
};

}  // namespace pinion
