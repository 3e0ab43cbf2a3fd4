#include "base/os/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <filesystem>
#include <set>

#include "base/os/file_descriptor.h"

namespace pinion {

std::string read_text(const std::string& path, size_t max_bytes) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return read_text(file.get(), max_bytes);
}

std::string read_text(int fd, size_t max_bytes) {
  std::array<char, 16384> buffer{};
  std::string text;
  for (ssize_t length = buffer.size(); length == std::ssize(buffer) && text.size() < max_bytes;) {
    length = read_at(fd, buffer.data(), buffer.size(), text.size());
    if (length > 0) text.append(buffer.data(), static_cast<size_t>(length));
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

std::optional<uint64_t> first_number(std::string_view text, int base) {
  uint64_t value = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return result.ec == std::errc{} ? std::optional(value) : std::nullopt;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::string_view part = text.substr(0, text.find(separator));
    if (!part.empty()) parts.emplace_back(part);
    text.remove_prefix(std::min(part.size() + 1, text.size()));
  }
  return parts;
}

std::vector<std::string> list_directory(const std::string& path) {
  std::set<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error); !error && entry != end(entry);
       entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  return {names.begin(), names.end()};
}

std::string read_link(const std::string& path) {
  std::error_code error;
  return std::filesystem::read_symlink(path, error);
}

ssize_t read_at(int fd, void* data, size_t length, size_t offset) {
  size_t done = 0;
  while (done < length) {
    const ssize_t count =
        pread(fd, static_cast<char*>(data) + done, length - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) return -1;
    if (count == 0) break;
    if (count > 0) done += static_cast<size_t>(count);
  }
  return static_cast<ssize_t>(done);
}

}  // namespace pinion
