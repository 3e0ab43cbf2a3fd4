// What the kernel says about the process's mappings.
#pragma once

#include <cstddef>
#include <optional>

#include "memory/proc_file.h"
#include "memory/range.h"

namespace pinion {

struct Mapping {
  Range range;
  // No file or other process stands behind it, so only this process's own calls can replace its pages.
  bool private_anonymous = false;
  bool heap = false;
  bool shared = false;
  int protection = 0;  // as for mmap
};

// Costs one system call for each mapping on Linux 6.11 and later, and a pass over /proc/self/maps before.
class MappingReader {
 public:
  MappingReader() noexcept;
  // The first mapping that ends above `address`, which must not decrease from call to call.
  [[nodiscard]] std::optional<Mapping> at_or_after(uintptr_t address) noexcept;

 private:
  std::optional<Mapping> scan_to(uintptr_t address) noexcept;

  ProcFile maps_;
  bool can_query_ = true;
};

// Whether a mapping with exactly these bounds has a file or shared memory behind it. One quick system call.
bool is_file_mapping(Range bounds) noexcept;
bool is_mapped(Range pages) noexcept;
// Whether mapped pages can be read, or written, without a signal. A large range stays as sparse as it is.
bool is_accessible(Range pages, bool for_writing) noexcept;
// Both of the above, in one system call if the range is short.
bool is_usable(Range pages, bool for_writing) noexcept;
size_t count_mappings() noexcept;
size_t max_mappings() noexcept;

}  // namespace pinion
