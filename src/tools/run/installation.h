// Where the files that came with this command lie: installed, moved as a whole, or in the build tree.
#pragma once

#include <string>

namespace pinion {

inline constexpr const char* plugin_name = "/libpinion-fi.so";

// Each is empty if the file is not there.
std::string provider_directory();
std::string mrecv_library();

}  // namespace pinion
