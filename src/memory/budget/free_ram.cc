// Reads how much RAM is left, and counts the pages that pinning would add.
#include "memory/budget/free_ram.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>

#include "base/os/system.h"
#include "memory/budget/cgroup.h"
#include "memory/proc_file.h"

namespace pinion {
namespace {

constexpr const char* meminfo_path = "/proc/meminfo";
constexpr size_t least_checked_bytes = size_t{4} << 20;

// Huge pages that are mapped but untouched are set aside already, and do not count as available.
size_t reserved_huge_bytes() noexcept {
  return read_proc_number(meminfo_path, "HugePages_Rsvd:").value_or(0) *
         read_proc_number(meminfo_path, "Hugepagesize:").value_or(0) * 1024;
}

// A hole ends the count: the registration then fails by itself, with the right error.
bool has_more_absent_than(Range pages, size_t allowed_bytes) noexcept {
  std::array<unsigned char, 4096> resident{};
  const size_t page = page_bytes();
  size_t absent_bytes = 0;
  for (uintptr_t at = pages.start; at < pages.end && absent_bytes <= allowed_bytes;) {
    const size_t count = std::min(resident.size(), (pages.end - at) / page);
    if (syscall(SYS_mincore, at, count * page, resident.data()) != 0) return false;
    for (size_t index = 0; index < count; ++index) absent_bytes += (resident[index] & 1) == 0 ? page : 0;
    at += count * page;
  }
  return absent_bytes > allowed_bytes;
}

bool fits(Range pages, size_t allowed_bytes) noexcept {
  return pages.size() <= allowed_bytes || !has_more_absent_than(pages, allowed_bytes + reserved_huge_bytes());
}

}  // namespace

size_t available_ram_bytes() noexcept {
  const std::optional<uint64_t> kibibytes = read_proc_number(meminfo_path, "MemAvailable:");
  return std::min<size_t>(kibibytes ? *kibibytes * 1024 : SIZE_MAX, cgroup_room_bytes());
}

size_t online_cores() noexcept { return static_cast<size_t>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L)); }

bool fits_ram_share(Range pages) noexcept {
  return pages.size() < least_checked_bytes || !has_more_absent_than(pages, least_checked_bytes - 1) ||
         fits(pages, available_ram_bytes() / 2 / online_cores());
}

RamClaim::RamClaim(Range pages) noexcept
    : granted_(fits_ram_share(pages) || (fits(pages, available_ram_bytes() / 2) && wait_for_turn() &&
                                         fits(pages, available_ram_bytes() / 2))) {}

// Closing would not unlock while a forked child has a copy of the descriptor.
RamClaim::~RamClaim() {
  if (turn_) flock(turn_.get(), LOCK_UN);
}

// Every process of the node can open this file, and a lock on it ends with its holder. The wait is bounded,
// since the holder may be stopped in a debugger.
bool RamClaim::wait_for_turn() noexcept {
  const Uncancellable uncancellable;
  turn_.reset(open(meminfo_path, O_RDONLY | O_CLOEXEC));
  const uint64_t deadline = now_ns() + 10 * second_ns;
  while (flock(turn_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (now_ns() > deadline) return false;
    usleep(1000);
  }
  return true;
}

}  // namespace pinion
