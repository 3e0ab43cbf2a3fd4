// Memory straight from the kernel. Unlike the host program's heap, it is certain to go back when freed.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace pinion {

// Under AddressSanitizer, marks pooled memory so that a use after release is caught.
inline void poison([[maybe_unused]] const void* address, [[maybe_unused]] size_t bytes) noexcept {
#if defined(__SANITIZE_ADDRESS__)
  ASAN_POISON_MEMORY_REGION(address, bytes);
#endif
}

inline void unpoison([[maybe_unused]] const void* address, [[maybe_unused]] size_t bytes) noexcept {
#if defined(__SANITIZE_ADDRESS__)
  ASAN_UNPOISON_MEMORY_REGION(address, bytes);
#endif
}

// Null on failure.
inline void* map_pages(size_t bytes) noexcept {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return address == MAP_FAILED ? nullptr : address;
}

inline void unmap_pages(void* address, size_t bytes) noexcept {
  unpoison(address, bytes);
  munmap(address, bytes);
}

template <class T>
struct PageAllocator {
  using value_type = T;

  PageAllocator() = default;
  template <class U>
  explicit PageAllocator(const PageAllocator<U>& /*other*/) noexcept {}

  T* allocate(size_t count) {
    void* address = map_pages(count * sizeof(T));
    if (address == nullptr) throw std::bad_alloc();
    return static_cast<T*>(address);
  }
  void deallocate(T* address, size_t count) noexcept { unmap_pages(address, count * sizeof(T)); }
  friend bool operator==(PageAllocator /*a*/, PageAllocator /*b*/) noexcept { return true; }
};

}  // namespace pinion
