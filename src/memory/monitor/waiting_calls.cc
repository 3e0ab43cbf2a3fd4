// Reads each thread's system call from /proc. A thread counts as blocked before its event can be seen.
#include "memory/monitor/waiting_calls.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>

#include <cstdio>

#include "base/os/compat.h"
#include "memory/monitor/syscall_hook.h"
#include "memory/monitor/unmap_log.h"
#include "memory/proc_file.h"

namespace pinion {
namespace {

// The file holds "running", or the call's number and then its arguments in hexadecimal.
bool publish_call_of(const char* thread) noexcept {
  std::array<char, 64> path{};
  std::ignore = std::snprintf(path.data(), path.size(), "/proc/self/task/%.16s/syscall", thread);
  ProcFile file(path.data());
  std::string_view line = file.next_line().value_or("");
  SystemCall call{static_cast<long>(leading_number(take_word(line))), {}};
  for (auto& argument : call.arguments) {
    const std::string_view word = take_word(line);
    if (!word.starts_with("0x")) return false;
    argument = leading_number(word.substr(2), 16);
  }
  if (call.number != SYS_brk) return publish_effects(call);
  // The kernel has moved the break already, and the C library has not heard yet.
  const Range freed{call.arguments[0], reinterpret_cast<uintptr_t>(sbrk(0))};
  if (freed.start == 0 || freed.start >= freed.end) return false;
  publish_unmap({freed.whole_pages()});
  return true;
}

}  // namespace

void publish_waiting_calls() noexcept {
  const FileDescriptor threads(open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  alignas(dirent64) std::array<char, 4096> entries{};
  bool found = false;
  for (ssize_t bytes = 0; (bytes = getdents64(threads.get(), entries.data(), entries.size())) > 0;) {
    for (ssize_t at = 0; at < bytes;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[static_cast<size_t>(at)]);
      if (entry->d_name[0] != '.') found |= publish_call_of(entry->d_name);
      at += entry->d_reclen;
    }
  }
  if (!found) publish_unmap({all_addresses, true});
}

}  // namespace pinion
