#include "api/harness/device_buffers.h"

#include <sys/resource.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "api/harness/channel.h"
#include "api/harness/process.h"
#include "test/gpu/driver.h"

namespace pinion::test {
namespace {

cuda::Context buffer_context = nullptr;
std::atomic<bool> provider_met_one{false};

// The context is current only during our own calls, so the provider must see to its own on every thread.
struct InContext {
  InContext() { check(driver().context_push(buffer_context)); }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    cuda::Context popped = nullptr;
    driver().context_pop(&popped);
  }
};

unsigned attribute_of(const void* address, cuda::PointerAttribute name) {
  unsigned value = 0;
  void* place = &value;
  check(driver().pointer_attributes(1, &name, &place, cuda::pointer_to(address)));
  return value;
}

void make_room_in_fake() {
  fake().capacity_bytes = size_t{1} << 30;
  // Each of its allocations is a file.
  rlimit files{};
  must(getrlimit(RLIMIT_NOFILE, &files));
  files.rlim_cur = files.rlim_max;
  must(setrlimit(RLIMIT_NOFILE, &files));
}

}  // namespace

void choose_buffers() {
  const char* given = std::getenv("PINION_TEST_BUFFERS");
  const std::string choice = given != nullptr ? given : "host";
  if (choice == "host") return;
  if (choice == "staged") {
    setenv("FI_PINION_GPU_IPC", "no", 1);
    setenv("FI_PINION_GPU_DIRECT", "no", 1);
  } else if (choice != "device") {
    abandon("PINION_TEST_BUFFERS must be host, device or staged");
  }
  if (!uses_real_gpu()) make_room_in_fake();
  check(driver().init(0));
  check(driver().primary_retain(&buffer_context, 0));
  note_device_buffers(false);
}

bool buffers_on_device() { return buffer_context != nullptr; }

void* allocate_buffer(size_t bytes) {
  if (!buffers_on_device()) return operator new(bytes);
  const InContext current;
  cuda::Pointer address = 0;
  check(driver().allocate(&address, bytes));
  return cuda::address_of(address);
}

void free_buffer(void* address) {
  if (!is_on_device(address)) return operator delete(address);
  // The provider sets this on each allocation that it is given.
  if (attribute_of(address, cuda::PointerAttribute::sync_memops) != 0 && !provider_met_one.exchange(true))
    note_device_buffers(true);
  const InContext current;
  check(driver().free(cuda::pointer_to(address)));
}

bool is_on_device(const void* address) {
  return buffers_on_device() && address != nullptr &&
         attribute_of(address, cuda::PointerAttribute::memory_type) == cuda::device_memory;
}

void copy_bytes(void* into, const void* from, size_t bytes) {
  if (bytes == 0) return;
  std::vector<uint8_t> between;
  if (is_on_device(from)) {
    const InContext current;
    between.resize(bytes);
    check(driver().to_host(between.data(), cuda::pointer_to(from), bytes));
    from = between.data();
  }
  if (!is_on_device(into)) return void(std::memcpy(into, from, bytes));
  const InContext current;
  check(driver().to_device(cuda::pointer_to(into), from, bytes));
  // Only the default stream: a wait for the whole context would finish the provider's copies for it.
  check(driver().stream_synchronize(nullptr));
}

}  // namespace pinion::test
