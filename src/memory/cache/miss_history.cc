// A bounded map from ranges to the reason why they left the cache.
#include "memory/cache/miss_history.h"

#include "base/error.h"

namespace pinion {

void MissHistory::note(Range range, MissReason reason) noexcept {
  if (records_.size() >= max_records)
    std::erase_if(records_, [this](const auto& old) { return noted_ - old.second.number > max_records / 2; });
  auto next = records_.upper_bound(range.start);
  while (next != records_.end() && next->second.start < range.end) next = records_.erase(next);
  // Without memory, the next miss here counts as a first use.
  try_allocating([&] { records_.emplace_hint(next, range.end, Record{range.start, noted_++, reason}); });
}

MissReason MissHistory::reason_for(Range range) const noexcept {
  const auto found = records_.upper_bound(range.start);
  return found != records_.end() && found->second.start < range.end ? found->second.reason
                                                                    : MissReason::first_use;
}

}  // namespace pinion
