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

}  // namespace pinion
