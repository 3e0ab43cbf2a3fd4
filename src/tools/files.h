// What the command needs of files and the environment, beyond base/os/files.h.
#pragma once

#include <string>
#include <string_view>

#include "base/os/cannot.h"
#include "base/os/files.h"

namespace pinion {

std::string variable(const char* name);

// The first 4 MiB, for files such as a process's maps.
inline std::string read_long_text(const std::string& path) { return read_text(path, size_t{4} << 20); }
// The value in a file of "Name:  value" lines.
std::string field_of(std::string_view text, std::string_view name);

bool exists(const std::string& path);
std::string directory_of(const std::string& path);

[[nodiscard]] bool write_all(int fd, std::string_view text);

}  // namespace pinion
