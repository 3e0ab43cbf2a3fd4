// Small reads of /proc and /sys. Whatever is missing reads as empty.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pinion {

// Without the final newline.
std::string read_text(const std::string& path);
std::string read_text(int fd);
std::optional<uint64_t> first_number(std::string_view text, int base = 10);
std::vector<std::string> split(std::string_view text, char separator);

// Sorted, without the dot entries.
std::vector<std::string> list_directory(const std::string& path);
std::string read_link(const std::string& path);

// Returns how many bytes there were, or -1 with errno set.
ssize_t read_at(int fd, void* data, size_t length, size_t offset);

}  // namespace pinion
