// Reads the kernel's text files line by line, without allocating.
#pragma once

#include <array>
#include <climits>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/os/file_descriptor.h"

namespace pinion {

class ProcFile {
 public:
  // A file that cannot be opened has no lines.
  explicit ProcFile(const char* path) noexcept;

  [[nodiscard]] int fd() const noexcept { return fd_.get(); }
  // Valid until the next call. A line longer than the buffer is cut short.
  [[nodiscard]] std::optional<std::string_view> next_line() noexcept;

 private:
  FileDescriptor fd_;
  std::array<char, PATH_MAX> buffer_;
  size_t taken_ = 0;
  size_t filled_ = 0;
  bool skipping_ = false;
};

// Removes the first space-separated word from `text` and returns it.
std::string_view take_word(std::string_view& text) noexcept;
// The number that `text` starts with, or 0.
uint64_t leading_number(std::string_view text, int base = 10) noexcept;
// The number after `label` on the first line that starts with it.
std::optional<uint64_t> read_proc_number(const char* path, std::string_view label = "") noexcept;

}  // namespace pinion
