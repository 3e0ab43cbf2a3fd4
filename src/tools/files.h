// Small reads of /proc, /sys and the environment. Whatever is missing reads as empty.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pinion {

std::string variable(const char* name);

// Without the final newline.
std::string read_text(const std::string& path);
std::string read_text(int fd);
// The first 4 MiB, for files such as a process's maps.
std::string read_long_text(const std::string& path);
std::optional<uint64_t> first_number(std::string_view text, int base = 10);
// The value in a file of "Name:  value" lines.
std::string field_of(std::string_view text, std::string_view name);
std::vector<std::string> split(std::string_view text, char separator);

// Sorted, without the dot entries.
std::vector<std::string> list_directory(const std::string& path);
std::string read_link(const std::string& path);
bool exists(const std::string& path);
std::string directory_of(const std::string& path);

// Throws an Error that says "cannot ACTION: " and the text of errno.
[[noreturn]] void cannot(const std::string& action);

// Returns how many bytes there were, or -1 with errno set.
ssize_t read_at(int fd, void* data, size_t length, size_t offset);
[[nodiscard]] bool write_all(int fd, std::string_view text);

}  // namespace pinion
