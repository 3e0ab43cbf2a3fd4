#include "tools/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "base/error.h"
#include "base/os/file_descriptor.h"
#include "base/os/system.h"

namespace pinion {

std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the command has one thread
  return value != nullptr ? value : "";
}

std::string read_text(const std::string& path) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return read_text(file.get());
}

std::string read_text(int fd) {
  std::array<char, 16384> buffer{};
  const ssize_t length = read_at(fd, buffer.data(), buffer.size(), 0);
  std::string text(buffer.data(), length > 0 ? static_cast<size_t>(length) : 0);
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

std::string read_long_text(const std::string& path) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 16384> buffer{};
  std::string text;
  for (ssize_t length = 0;
       text.size() < (4U << 20) && (length = read(file.get(), buffer.data(), buffer.size())) > 0;)
    text.append(buffer.data(), static_cast<size_t>(length));
  return text;
}

std::optional<uint64_t> first_number(std::string_view text, int base) {
  uint64_t value = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return result.ec == std::errc{} ? std::optional(value) : std::nullopt;
}

std::string field_of(std::string_view text, std::string_view name) {
  for (const std::string& line : split(text, '\n')) {
    if (!line.starts_with(name) || line[name.size()] != ':') continue;
    const size_t start = line.find_first_not_of(" \t", name.size() + 1);
    return start != std::string::npos ? line.substr(start) : "";
  }
  return {};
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

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

std::string directory_of(const std::string& path) {
  const std::string parent = std::filesystem::path(path).parent_path();
  return parent.empty() ? "." : parent;
}

void cannot(const std::string& action) {
  const int code = errno;
  throw Error(code, "cannot " + action + ": " + error_text(code));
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

bool write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(fd, text.data(), text.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) text.remove_prefix(static_cast<size_t>(count));
  }
  return true;
}

}  // namespace pinion
