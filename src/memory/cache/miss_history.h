// Why recent ranges left the cache, so that a miss can be given its true reason.
#pragma once

#include <cstdint>
#include <map>

#include "memory/range.h"
#include "observe/stats.h"

namespace pinion {

class MissHistory {
 public:
  void note(Range range, MissReason reason) noexcept;
  // first_use for memory that was never cached, or too long ago.
  [[nodiscard]] MissReason reason_for(Range range) const noexcept;

 private:
  static constexpr uint64_t max_records = 8192;

  struct Record {
    uintptr_t start;
    uint64_t number;
    MissReason reason;
  };

  std::map<uintptr_t, Record> records_;  // by end; they do not overlap
  uint64_t noted_ = 0;
};

}  // namespace pinion
