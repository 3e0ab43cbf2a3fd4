// Small reads of /proc and /sys. Whatever is missing reads as empty, or as 0.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pinion {

// The start of a file, without the final newline.
std::string read_text(const std::string& path, size_t max_bytes = 16384);
std::string read_text(int fd, size_t max_bytes = 16384);
std::optional<uint64_t> first_number(std::string_view text, int base = 10);
inline uint64_t read_number(const std::string& path) { return first_number(read_text(path)).value_or(0); }
std::vector<std::string> split(std::string_view text, char separator);

// Sorted, without the dot entries.
std::vector<std::string> list_directory(const std::string& path);
std::string read_link(const std::string& path);

// Returns how many bytes there were, or -1 with errno set.
ssize_t read_at(int fd, void* data, size_t length, size_t offset);

}  // namespace pinion
