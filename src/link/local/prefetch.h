// A line that another core holds takes longer to arrive than a small message takes to process, so the link
// asks for lines as early as it can tell that it will need them.
#pragma once

#include <cstddef>
#include <span>

#include "base/prefetch.h"
#include "link/local/layout.h"

namespace pinion::local {

// The first line of a packet is the reader's next load anyway.
inline void prefetch_rest(std::span<const std::byte> packet) noexcept {
  for (size_t at = line_bytes - sizeof(EntryHeader); at < packet.size(); at += line_bytes) {
    __builtin_prefetch(&packet[at]);
  }
}

}  // namespace pinion::local
