// The Error of a system call that has failed.
#pragma once

#include <cerrno>
#include <string>

#include "base/error.h"
#include "base/os/system.h"

namespace pinion {

// Throws an Error that says "cannot ACTION: " and the text of the code.
[[noreturn]] inline void cannot(const std::string& action, int code = errno) {
  throw Error(code, "cannot " + action + ": " + error_text(code));
}

}  // namespace pinion
