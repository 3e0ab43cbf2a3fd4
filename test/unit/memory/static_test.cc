// In a statically linked program no call goes through a symbol table, and there is no shared glibc to patch.
#include <gtest/gtest.h>
#include <linux/userfaultfd.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "base/os/compat.h"
#include "memory/cache/registration_cache.h"
#include "unit/memory/registrars.h"

// The only thing that the cache needs of libfabric, whose static library would bring every provider along.
extern "C" const char* fi_strerror(int code) { return std::strerror(code); }

namespace pinion::test {
namespace {

TEST(StaticProgram, FreeOfALargeBlockLeavesNothingStale) {
  if (!UringRegistrar::available()) GTEST_SKIP() << "io_uring is not allowed";
  if (!FileDescriptor(static_cast<int>(syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY))))
    GTEST_SKIP() << "userfaultfd is not allowed";
  // Past glibc's largest threshold, so that free always unmaps it.
  constexpr size_t block_bytes = size_t{64} << 20;
  UringRegistrar registrar;
  RegistrationCache cache(registrar, {.monitor = MonitorChoice::userfaultfd});
  std::vector<uint8_t> wire(65536);
  for (uint8_t round = 1; round <= 4; ++round) {
    void* block = std::malloc(block_bytes);
    for (int use = 0; use < 2; ++use) {
      std::memset(block, round, wire.size());
      Pin pin;
      ASSERT_EQ(cache.acquire(block, wire.size(), Access::local_write, pin), 0);
      registrar.send(pin.keys(), block, wire);
      EXPECT_EQ(std::ranges::count(wire, round), std::ssize(wire));
    }
    std::free(block);
  }
  EXPECT_EQ(cache.stats().hits.get(), 4U);
}

}  // namespace
}  // namespace pinion::test
