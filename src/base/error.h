// Setup code throws Error; the data path returns 0 or a negative FI_E code.
#pragma once

#include <rdma/fi_errno.h>

#include <stdexcept>
#include <string>

namespace pinion {

class Error : public std::runtime_error {
 public:
  // `code` is a positive FI_E code or errno.
  Error(int code, const std::string& reason) : std::runtime_error(reason), code_(code) {}
  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  int code_;
};

// Runs a step of the data path that needs the heap. False if memory ran out.
bool try_allocating(auto step) noexcept try {
  step();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace pinion
