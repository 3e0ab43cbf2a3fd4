// Nameless shared memory, sealed so that no peer can shrink it under a mapping.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

#include "base/error.h"
#include "base/os/file_descriptor.h"

namespace pinion::local {

// Throws an Error made of `action`, errno and, where there is one, the cure.
[[noreturn]] void throw_system_error(const char* action);

// Zeroed. Throws Error.
FileDescriptor create_shared_memory(const char* name, size_t bytes);
// Throws Error, with FI_EINVAL unless `fd` is sealed memory of exactly this size.
void* map_shared_memory(int fd, size_t bytes);

template <class T>
struct Unmap {
  void operator()(T* memory) const noexcept { munmap(memory, sizeof(T)); }
};

template <class T>
using Mapped = std::unique_ptr<T, Unmap<T>>;

template <class T>
Mapped<T> map_shared(const FileDescriptor& fd) {
  return Mapped<T>(static_cast<T*>(map_shared_memory(fd.get(), sizeof(T))));
}

}  // namespace pinion::local
