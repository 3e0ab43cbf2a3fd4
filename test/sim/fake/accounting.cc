// Charges heap blocks and mappings to the simulated process that takes them.
#include <malloc.h>
#include <sys/mman.h>

#include <cstdlib>
#include <new>

#include "test/sim/fake/world.h"

namespace {

void charge(size_t taken, size_t given_back) noexcept {
  if (pinion::sim::Process* process = pinion::sim::RunAs::current()) {
    process->own_bytes += static_cast<int64_t>(taken) - static_cast<int64_t>(given_back);
  }
}

void* take(size_t bytes, size_t alignment = alignof(std::max_align_t)) noexcept {
  void* block = nullptr;
  if (posix_memalign(&block, alignment, bytes == 0 ? 1 : bytes) != 0) return nullptr;
  charge(malloc_usable_size(block), 0);
  return block;
}

void* or_throw(void* block) {
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

void give_back(void* block) noexcept {
  charge(0, malloc_usable_size(block));
  std::free(block);  // NOLINT(cppcoreguidelines-no-malloc)
}

}  // namespace

// A sanitizer defines each of these, so none can be left to its default.
#pragma GCC visibility push(default)
using std::align_val_t, std::nothrow_t;
void* operator new(size_t bytes) { return or_throw(take(bytes)); }
void* operator new[](size_t bytes) { return or_throw(take(bytes)); }
void* operator new(size_t bytes, align_val_t to) { return or_throw(take(bytes, static_cast<size_t>(to))); }
void* operator new[](size_t bytes, align_val_t to) { return or_throw(take(bytes, static_cast<size_t>(to))); }
void* operator new(size_t bytes, const nothrow_t& /*tag*/) noexcept { return take(bytes); }
void* operator new[](size_t bytes, const nothrow_t& /*tag*/) noexcept { return take(bytes); }
void* operator new(size_t bytes, align_val_t to, const nothrow_t& /*tag*/) noexcept {
  return take(bytes, static_cast<size_t>(to));
}
void* operator new[](size_t bytes, align_val_t to, const nothrow_t& /*tag*/) noexcept {
  return take(bytes, static_cast<size_t>(to));
}
void operator delete(void* block) noexcept { give_back(block); }
void operator delete[](void* block) noexcept { give_back(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { give_back(block); }
void operator delete[](void* block, size_t /*bytes*/) noexcept { give_back(block); }
void operator delete(void* block, align_val_t /*to*/) noexcept { give_back(block); }
void operator delete[](void* block, align_val_t /*to*/) noexcept { give_back(block); }
void operator delete(void* block, size_t /*bytes*/, align_val_t /*to*/) noexcept { give_back(block); }
void operator delete[](void* block, size_t /*bytes*/, align_val_t /*to*/) noexcept { give_back(block); }
#pragma GCC visibility pop

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names
extern "C" {

void* __real_mmap(void* address, size_t length, int protection, int flags, int fd, off_t offset);
int __real_munmap(void* address, size_t length);

void* __wrap_mmap(void* address, size_t length, int protection, int flags, int fd, off_t offset) {
  void* mapping = __real_mmap(address, length, protection, flags, fd, offset);
  if (mapping != MAP_FAILED && (flags & MAP_FIXED) == 0) charge(length, 0);
  return mapping;
}

int __wrap_munmap(void* address, size_t length) {
  charge(0, length);
  return __real_munmap(address, length);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
