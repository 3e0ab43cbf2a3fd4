// Where receives and messages meet: one for each endpoint, or for all those of a shared receive context.
// They may then belong to different engines, whose callers hold one lock. Only Receivers change it.
#pragma once

#include <array>
#include <unordered_map>

#include "engine/completion/member.h"
#include "engine/receive/matcher.h"
#include "engine/request/request_pools.h"

namespace pinion {

struct Inbox {
  Inbox(const Member& owning, ReceivePool& receives, SlabHeap& heap) noexcept
      : pool(receives), owner(owning), matchers{Matcher(heap), Matcher(heap)}, arriving(heap) {}

  // A branch, so that work on the matcher need not wait for a packet's flags to load.
  Matcher& matcher(bool tagged) noexcept {
    return __builtin_expect_with_probability(tagged, true, 0.999) != 0 ? matchers[1] : matchers[0];
  }
  [[nodiscard]] bool has_messages() const noexcept {
    return matchers[0].has_messages() || matchers[1].has_messages() || !claims.empty();
  }
  void trim() noexcept {
    for (Matcher& queue : matchers) queue.trim();
  }

  ReceivePool& pool;
  const Member& owner;  // hears of the receives that end without a message
  size_t min_multi_receive_bytes = 64;
  std::array<Matcher, 2> matchers;                       // untagged and tagged
  IndexedQueue<Receive, 1> arriving;                     // receives that have matched and lack bytes
  std::unordered_map<void*, UnexpectedMessage*> claims;  // by the context of their peek
};

inline bool has_shared_inbox(const Member& member) noexcept { return &member.inbox->owner != &member; }

}  // namespace pinion
