// The ways in which a program can put new pages at an old address.
#pragma once

#include <ostream>
#include <vector>

#include "unit/memory/rig.h"

namespace pinion::test {

struct Replacement {
  enum Route : uint8_t {
    common_call,  // every hooking library sees it
    rare_call,    // through the C library, but Open MPI's or UCX's hooks may miss it
    raw_call      // straight into the kernel
  };

  const char* name;
  Route route;
  void (*replace)(Span pages);

  friend void PrintTo(const Replacement& way, std::ostream* out) { *out << way.name; }
};

// Before Linux 6.5, io_uring refuses System V memory, so ways that end in it are left out.
bool can_pin_system_v();
bool has_guard_pages();
// The ways that Linux 6.13 added: guard pages, and process_madvise on the caller's own memory.
std::vector<Replacement> guard_page_replacements();
// All that this kernel has.
std::vector<Replacement> replacements();

// Caches a buffer, replaces its pages, and transfers again. Unless `blind`, an external monitor is told.
testing::AssertionResult survives(Rig& rig, const Replacement& way, bool blind = false);
testing::AssertionResult survives_negative_sbrk(Rig& rig, bool blind = false);

}  // namespace pinion::test
