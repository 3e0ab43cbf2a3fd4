// What a patched C library calls in the place of a memory system call.
#pragma once

#include "memory/monitor/syscall_patch.h"

namespace pinion {

// Publishes the ranges that `call` replaces, and makes it. It runs inside allocators and signal handlers, on
// any thread, so it does nothing else.
long publish_and_call(const SystemCall& call) noexcept;

// Only publishes. False if the call replaces no pages.
bool publish_effects(const SystemCall& call) noexcept;

}  // namespace pinion
