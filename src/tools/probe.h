// A trial that runs in a child process, so that a driver that crashes or hangs becomes a finding.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

#include "base/os/file_descriptor.h"

namespace pinion {

struct ProbeResult {
  bool ok = false;
  std::string text;      // the trial's answer, or why there is none
  std::string warnings;  // what the provider and the libraries wrote meanwhile, as one line

  // The failure, with the provider's own words for it.
  [[nodiscard]] std::string reason() const { return warnings.empty() ? text : text + " (" + warnings + ")"; }
};

class Probe {
 public:
  // `trial` returns its answer or throws.
  explicit Probe(const std::function<std::string()>& trial);
  ~Probe();

  [[nodiscard]] pid_t pid() const { return pid_; }
  ProbeResult wait();

 private:
  FileDescriptor answer_;
  FileDescriptor output_;
  pid_t pid_ = 0;
};

// For use inside a trial. Null unsets it.
void set_variable(const char* name, const char* value);

}  // namespace pinion
