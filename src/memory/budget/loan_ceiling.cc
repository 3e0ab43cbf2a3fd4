#include "memory/budget/loan_ceiling.h"

#include <unistd.h>

#include <algorithm>

#include "memory/budget/free_ram.h"
#include "memory/proc_file.h"
#include "memory/range.h"

namespace pinion {

// Every endpoint holds its port as an abstract socket, whichever link it uses. Its connections have the same
// name and another state, and its wake socket has another type.
size_t endpoints_on_node(const char* socket_table) noexcept {
  constexpr std::string_view unconnected_seqpacket = " 0005 01 ";
  size_t count = 0;
  ProcFile sockets(socket_table);
  while (const auto line = sockets.next_line()) {
    if (line->find(" @pinion/") != line->npos && line->find(unconnected_seqpacket) != line->npos) ++count;
  }
  return std::max<size_t>(count, 1);
}

size_t loan_ceiling_bytes(size_t loaned) noexcept {
  const size_t ram = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_bytes();
  return (std::min(available_ram_bytes(), ram) + loaned) / 4 / endpoints_on_node();
}

}  // namespace pinion
