// The arithmetic of the pin budget and the memlock limit.
#include "memory/budget/pin_budget.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>

#include "base/os/system.h"
#include "memory/budget/free_ram.h"
#include "memory/proc_file.h"
#include "memory/range.h"
#include "observe/stats.h"

namespace pinion {
namespace {

constexpr size_t mebibyte = size_t{1} << 20;
constexpr size_t least_backed_off_bytes = 8 * mebibyte;
constexpr uint64_t back_off_ns = 30 * second_ns;

size_t minus(size_t a, size_t b) noexcept { return a - std::min(a, b); }

// Root in a user namespace has the capability, but the kernel does not honour it there.
bool in_initial_user_namespace() noexcept {
  ProcFile map("/proc/self/uid_map");
  return map.next_line().value_or(" 4294967295").ends_with(" 4294967295");
}

bool may_ignore_memlock() noexcept {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return syscall(SYS_capget, &header, sets.data()) == 0 && (sets[0].effective & (1U << CAP_IPC_LOCK)) != 0 &&
         in_initial_user_namespace();
}

// With a rank on every core, all caches together pin half of RAM at most.
size_t share_of_ram() noexcept {
  const size_t ram = static_cast<size_t>(std::max(sysconf(_SC_PHYS_PAGES), 1L)) * page_bytes();
  return ram / 2 / online_cores();
}

}  // namespace

size_t memlock_limit() noexcept {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur >= address_limit || may_ignore_memlock())
    return no_limit;
  return limit.rlim_cur;
}

void PinBudget::configure(std::optional<size_t> cache_max_bytes) noexcept {
  // A size of zero turns caching off, but transfers still pin while they run.
  const size_t bytes = cache_max_bytes.value_or(0) != 0 ? *cache_max_bytes : share_of_ram();
  {
    const std::lock_guard lock(mutex_);
    cache_max_bytes_ = std::min(bytes, address_limit);
  }
  reread_memlock();
}

void PinBudget::reread_memlock() noexcept {
  const size_t bytes = memlock_limit();
  const std::lock_guard lock(mutex_);
  memlock_bytes_ = bytes;
  publish();
}

bool PinBudget::try_charge(size_t bytes, Purpose purpose) noexcept {
  const std::lock_guard lock(mutex_);
  if (transfer_bytes_ + bytes > room(purpose)) return false;
  charged(purpose) += bytes;
  publish();
  return true;
}

void PinBudget::note_peak() noexcept {
  const std::lock_guard lock(mutex_);
  pin_stats().peak_bytes.raise_to(transfer_bytes_ + application_bytes_ + queue_bytes_);
}

void PinBudget::refund(size_t bytes, Purpose purpose) noexcept {
  const std::lock_guard lock(mutex_);
  charged(purpose) -= bytes;
  publish();
}

bool PinBudget::will_fit(size_t bytes, Purpose purpose) const noexcept {
  const std::lock_guard lock(mutex_);
  return minus(transfer_bytes_, leaving_bytes_) + bytes <= room(purpose);
}

void PinBudget::back_off() noexcept {
  const std::lock_guard lock(mutex_);
  const uint64_t now = now_ns();
  if (now < backed_off_until_ns_) return;
  backed_off_bytes_ = std::max(transfer_bytes_ / 4 * 3, least_backed_off_bytes);
  backed_off_until_ns_ = now + back_off_ns;
}

size_t PinBudget::room_for(Purpose purpose) const noexcept {
  const std::lock_guard lock(mutex_);
  return room(purpose);
}

bool PinBudget::memlock_refuses(size_t bytes, Purpose purpose) const noexcept {
  const std::lock_guard lock(mutex_);
  return transfer_bytes_ + bytes > memlock_room(purpose) && memlock_room(purpose) <= room(purpose);
}

// A quarter leaves room for transfers and for more links. Under a tiny limit, working at all comes first.
size_t PinBudget::queue_allowance() const noexcept {
  const size_t free = std::min(room_for(Purpose::queue), share_of_ram());
  return std::max(free / 4, std::min(free / 4 * 3, mebibyte / 4));
}

// An eighth is kept for queues, including those that a driver pins without telling us.
size_t PinBudget::memlock_room(Purpose purpose) const noexcept {
  const size_t kept = purpose == Purpose::queue ? 0 : std::min(memlock_bytes_ / 8, 64 * mebibyte);
  return minus(memlock_bytes_, kept + application_bytes_ + queue_bytes_);
}

size_t PinBudget::room(Purpose purpose) const noexcept {
  if (purpose != Purpose::transfer) return memlock_room(purpose);
  const bool backed_off = backed_off_until_ns_ != 0 && now_ns() < backed_off_until_ns_;
  return std::min({memlock_room(purpose), cache_max_bytes_, backed_off ? backed_off_bytes_ : no_limit});
}

size_t& PinBudget::charged(Purpose purpose) noexcept {
  if (purpose == Purpose::transfer) return transfer_bytes_;
  return purpose == Purpose::application ? application_bytes_ : queue_bytes_;
}

void PinBudget::publish() const noexcept {
  PinStats& stats = pin_stats();
  stats.pinned_bytes.set(transfer_bytes_ + application_bytes_ + queue_bytes_);
  stats.queue_bytes.set(queue_bytes_);
  stats.budget_bytes.set(std::min(memlock_bytes_, cache_max_bytes_ + application_bytes_ + queue_bytes_));
  stats.memlock_bytes.set(memlock_bytes_);
}

}  // namespace pinion
