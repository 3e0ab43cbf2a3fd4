// Finds the C library's functions, and notices when their code is rewritten.
#include "memory/monitor/patched_code.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>

#include <cstring>

namespace pinion {
namespace {

std::vector<const uint8_t*> with_unmapping_functions(std::vector<const uint8_t*> addresses) {
  for (const char* name : unmapping_functions) addresses.push_back(libc_function(name));
  return addresses;
}

}  // namespace

const uint8_t* libc_function(const char* name) noexcept {
  void* libc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);
  if (libc == nullptr) return nullptr;
  const void* function = dlsym(libc, name);
  dlclose(libc);
  return static_cast<const uint8_t*>(function);
}

void keep_this_library_loaded() noexcept {
  Dl_info self{};
  if (dladdr(&unmap_log_head, &self) != 0) dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

CodeChecksum::CodeChecksum(const std::vector<const uint8_t*>& addresses, size_t bytes) {
  for (const uint8_t* address : addresses)
    for (size_t at = 0; address != nullptr && at < bytes; at += sizeof(uint64_t))
      words_.push_back(address + at);
}

// Each word has an odd weight of its own, so a change to any one of them changes the sum.
uint64_t CodeChecksum::compute() const noexcept {
  uint64_t sum = 0;
  uint64_t weight = 1;
  for (const uint8_t* address : words_) {
    uint64_t word = 0;
    std::memcpy(&word, address, sizeof word);
    sum += word * (weight += 2 * 0x1e37'79b9'7f4a'7c15);
  }
  return sum;
}

HookMonitor::HookMonitor(MonitorChoice kind, std::vector<const uint8_t*> patches)
    : Monitor(kind), code_(with_unmapping_functions(std::move(patches)), sizeof(uint64_t)) {}

bool HookMonitor::is_current(Range /*range*/) noexcept {
  if (code_.compute() != expected_)
    stop(
        "another library has rewritten the C library's memory functions. FI_PINION_MONITOR=userfaultfd can "
        "live with that");
  return true;
}

}  // namespace pinion
