// Ringing and answering an endpoint's doorbell. No wake-up is lost because every access here is seq_cst: a
// ringer sets its bit and then looks for a sleeper, and a sleeper announces itself and then looks for bits.
#pragma once

#include <bit>

#include "link/local/layout.h"

namespace pinion::local {

inline void ring_doorbell(Doorbell& doorbell, uint32_t slot) noexcept {
  const uint32_t word = slot / 64;
  doorbell.words[word].fetch_or(uint64_t{1} << (slot % 64));
  doorbell.summary.fetch_or(uint64_t{1} << (word % 64));
}

// The sleep is marked as ended only after `wake`, so that a waker that is stopped half-way hinders no other.
inline void end_sleep(Doorbell& doorbell, auto wake) noexcept {
  uint64_t sleep = doorbell.sleep.load();
  if (sleep != 0 && wake()) doorbell.sleep.compare_exchange_strong(sleep, 0);
}

inline void answer_doorbell(Doorbell& doorbell, auto visit_slot) noexcept {
  for (uint64_t groups = doorbell.summary.exchange(0); groups != 0; groups &= groups - 1) {
    for (size_t word = std::countr_zero(groups); word < doorbell.words.size(); word += 64) {
      if (doorbell.words[word].load() == 0) continue;
      for (uint64_t slots = doorbell.words[word].exchange(0); slots != 0; slots &= slots - 1) {
        visit_slot(word * 64 + std::countr_zero(slots));
      }
    }
  }
}

}  // namespace pinion::local
