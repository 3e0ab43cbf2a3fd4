// The registrations of one protection domain. Any threads may call a cache and release its Pins at once,
// but not while it is being destroyed. No lock is held across a registration or a hit's system call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "config/settings.h"
#include "memory/cache/lease.h"
#include "memory/cache/pin.h"
#include "memory/cache/registrar.h"
#include "observe/stats.h"

namespace pinion {

// Calls return 0, -FI_EINVAL or -FI_EFAULT for a bad range, or -FI_ENOMEM when pinning failed even after
// evicting. The cache reports each cause of failure itself.
class RegistrationCache {
 public:
  // Joins the process's monitor and budget. Throws Error if a monitor named in `settings` cannot start.
  RegistrationCache(Registrar& registrar, const Settings& settings);
  ~RegistrationCache();

  // Pins the whole range. One that the cache has no room for is pinned outside it, if memlock allows.
  [[nodiscard]] int acquire(const void* address, size_t length, Access access, Pin& pin) noexcept;
  // Pins as long a prefix of the range as the budget makes sensible: see Pin::covered_from.
  [[nodiscard]] int acquire_prefix(const void* address, size_t length, Access access, Pin& pin) noexcept;
  // For a buffer that may wait long for its peer: succeeds, with a prefix, only on a hit or while pins in
  // use are a small part of the budget. Reports nothing.
  [[nodiscard]] bool acquire_if_cheap(const void* address, size_t length, Access access, Pin& pin) noexcept;
  // Exactly this range and these rights, never shared, and deregistered with its last reference.
  [[nodiscard]] int register_exact(const void* address, size_t length, Access access, Pin& pin) noexcept;
  // As register_exact, with Access::own_base. Unless `pages_stay`, the lease is revoked before any of its
  // pages is replaced, and is null, with 0 returned, if no monitor can promise that. Throws Error.
  [[nodiscard]] int lease(const void* address, size_t length, Access access, bool pages_stay,
                          std::unique_ptr<Lease>& lease);
  // As register_exact, for a link's own buffers: may use the room that the budget keeps for queues.
  [[nodiscard]] int register_queue(const void* address, size_t length, Access access, Pin& pin) noexcept;
  // How many bytes a new link may plan to pin for its buffers and queues.
  [[nodiscard]] size_t queue_allowance() const noexcept;
  // For memory that a driver pins itself (queue pairs, completion queues): evicts idle registrations to
  // make room after a failure. Returns false, having reported why, if there was nothing to evict.
  [[nodiscard]] bool make_room(size_t wanted_bytes) noexcept;
  // Drops every registration that is not in use.
  void flush() noexcept;
  // Releases registrations whose memory has been unmapped. Cheap when there are none.
  void collect() noexcept;

  [[nodiscard]] const CacheStats& stats() const noexcept;

 private:
  class Policy;
  std::unique_ptr<Policy> policy_;
};

}  // namespace pinion
