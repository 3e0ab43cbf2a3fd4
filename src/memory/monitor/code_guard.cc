#include "memory/monitor/code_guard.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>

#include <algorithm>
#include <cstring>

namespace pinion {
namespace {

uint64_t read_word(const uint8_t* address) noexcept {
  uint64_t value = 0;
  std::memcpy(&value, address, sizeof value);
  return value;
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

GuardedMonitor::GuardedMonitor(MonitorChoice kind, std::vector<const uint8_t*> patches)
    : Monitor(kind, true) {
  for (const char* name : unmapping_functions)
    if (const uint8_t* entry = libc_function(name)) patches.push_back(entry);
  for (const uint8_t* address : patches)
    if (std::ranges::find(words_, address, &Word::address) == words_.end())
      words_.push_back({address, read_word(address)});
}

bool GuardedMonitor::catch_up(Range /*range*/) noexcept {
  uint64_t changed = 0;
  for (const Word& word : words_) changed |= read_word(word.address) ^ word.value;
  if (changed != 0) [[unlikely]]
    go_deaf(
        "another library has rewritten the C library's memory functions. FI_PINION_MONITOR=userfaultfd does "
        "not depend on them");
  return true;
}

}  // namespace pinion
