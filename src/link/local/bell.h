// Ringing and answering an endpoint's bell. The read-modify-writes order each side's earlier stores before
// its later loads, which is what keeps a wake-up from being lost.
#pragma once

#include <bit>

#include "link/local/layout.h"

namespace pinion::local {

inline void ring_bell(Bell& bell, uint32_t slot) noexcept {
  const uint32_t word = slot / 64;
  bell.words[word].fetch_or(uint64_t{1} << (slot % 64));
  bell.summary.fetch_or(uint64_t{1} << (word % 64));
}

// The sleep is marked as ended only after `wake`, so that a waker that is stopped half-way hinders no other.
inline void end_sleep(Bell& bell, auto wake) noexcept {
  uint64_t sleep = bell.sleep.load();
  if (sleep != 0 && wake()) bell.sleep.compare_exchange_strong(sleep, 0);
}

inline void answer_bell(Bell& bell, auto visit_slot) noexcept {
  for (uint64_t groups = bell.summary.exchange(0); groups != 0; groups &= groups - 1) {
    for (size_t word = std::countr_zero(groups); word < bell.words.size(); word += 64) {
      if (bell.words[word].load() == 0) continue;
      for (uint64_t slots = bell.words[word].exchange(0); slots != 0; slots &= slots - 1) {
        visit_slot(word * 64 + std::countr_zero(slots));
      }
    }
  }
}

}  // namespace pinion::local
