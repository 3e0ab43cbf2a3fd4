// Splits the kernel's text files into lines, words and numbers.
#include "memory/proc_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/os/cancel_state.h"
#include "base/os/files.h"

namespace pinion {
namespace {

void skip_spaces(std::string_view& text) noexcept {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
}

}  // namespace

ProcFile::ProcFile(const char* path) noexcept {
  const Uncancellable uncancellable;
  fd_.reset(open(path, O_RDONLY | O_CLOEXEC));
}

std::optional<std::string_view> ProcFile::next_line() noexcept {
  for (;;) {
    const std::string_view unread(buffer_.data() + taken_, filled_ - taken_);
    const size_t newline = unread.find('\n');
    if (newline != std::string_view::npos || unread.size() == buffer_.size()) {
      const bool cut = newline == std::string_view::npos;
      taken_ += cut ? unread.size() : newline + 1;
      if (!std::exchange(skipping_, cut)) return unread.substr(0, newline);
      continue;
    }
    std::memmove(buffer_.data(), unread.data(), unread.size());
    taken_ = 0;
    filled_ = unread.size();
    const Uncancellable uncancellable;
    const ssize_t got = read(fd_.get(), buffer_.data() + filled_, buffer_.size() - filled_);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return std::nullopt;
    filled_ += static_cast<size_t>(got);
  }
}

std::string_view take_word(std::string_view& text) noexcept {
  skip_spaces(text);
  const std::string_view word = text.substr(0, text.find_first_of(" \t"));
  text.remove_prefix(word.size());
  skip_spaces(text);
  return word;
}

uint64_t leading_number(std::string_view text, int base) noexcept {
  return first_number(take_word(text), base).value_or(0);
}

std::optional<uint64_t> read_proc_number(const char* path, std::string_view label) noexcept {
  ProcFile file(path);
  while (const std::optional<std::string_view> line = file.next_line())
    if (line->starts_with(label)) return leading_number(line->substr(label.size()));
  return std::nullopt;
}

}  // namespace pinion
