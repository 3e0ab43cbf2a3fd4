// Nameless shared memory, sealed so that no peer can shrink it under a mapping.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <map>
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
// Tells one piece of shared memory from all others that exist. Throws Error, as the last.
std::pair<uint64_t, uint64_t> identify_shared_memory(int fd);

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

// Maps each piece once, however many connections bring it: every mapping of a page counts as resident.
template <class T>
class MappingTable {
 public:
  // Throws Error.
  std::shared_ptr<T> map(const FileDescriptor& fd) {
    if (mappings_.size() >= sweep_at_) {
      std::erase_if(mappings_, [](const auto& entry) { return entry.second.expired(); });
      sweep_at_ = 2 * mappings_.size() + 1;
    }
    std::weak_ptr<T>& known = mappings_[identify_shared_memory(fd.get())];
    std::shared_ptr<T> memory = known.lock();
    if (!memory) known = memory = map_shared<T>(fd);
    return memory;
  }

 private:
  std::map<std::pair<uint64_t, uint64_t>, std::weak_ptr<T>> mappings_;
  size_t sweep_at_ = 0;
};

}  // namespace pinion::local
