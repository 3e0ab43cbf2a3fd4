#include "memory/budget/loan_ceiling.h"

#include <unistd.h>

#include <algorithm>

#include "memory/budget/free_ram.h"
#include "memory/proc_file.h"
#include "memory/range.h"

namespace pinion {
namespace {

// Every endpoint holds its port as an abstract socket, whichever link it uses. Its connections have the same
// name, and another state.
size_t endpoints_on_node() noexcept {
  constexpr std::string_view unconnected = " 01 ";
  size_t count = 0;
  ProcFile sockets("/proc/net/unix");
  while (const auto line = sockets.next_line()) {
    if (line->find(" @pinion/") != line->npos && line->find(unconnected) != line->npos) ++count;
  }
  return std::max<size_t>(count, 1);
}

}  // namespace

size_t loan_ceiling_bytes(size_t loaned) noexcept {
  const size_t ram = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_bytes();
  return (std::min(available_ram_bytes(), ram) + loaned) / 4 / endpoints_on_node();
}

}  // namespace pinion
