// The memory barrier between a shared flag and a copy that is not made of atomic accesses.
#pragma once

#include <atomic>

namespace pinion::local {

// Keeps every earlier load and store before every later one. A seq_cst store does not: on Arm, later plain
// accesses may pass it.
inline void full_fence() noexcept {
#ifndef __SANITIZE_THREAD__  // which rejects fences
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

}  // namespace pinion::local
