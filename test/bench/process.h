// The processes of a benchmark, and the socket between them.
#pragma once

#include <sys/types.h>

#include <functional>

#include "base/os/file_descriptor.h"

namespace pinion::bench {

// Throws unless `result` is zero or more.
void check(ssize_t result, const char* call);

// A socket to the other process.
struct SideChannel {
  template <class T>
  T swap(const T& mine) const {
    T theirs;
    exchange(&mine, &theirs, sizeof(T));
    return theirs;
  }
  void exchange(const void* mine, void* theirs, size_t bytes) const;
  [[nodiscard]] bool has_input() const;

  FileDescriptor socket;
};

class Process : public SideChannel {
 public:
  explicit Process(const std::function<void(const SideChannel&)>& body);
  ~Process();
  // Throws if the process failed.
  void wait();

 private:
  pid_t pid_;
};

// To the `index`th of the CPUs that this process may use.
void pin_to_cpu(int index);

// Makes cross-memory attach fail from now on, in this process and its children.
void deny_attach();

}  // namespace pinion::bench
