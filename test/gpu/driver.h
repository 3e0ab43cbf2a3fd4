// The CUDA driver as a test program uses it: the fake one, or with PINION_TEST_GPU=real the machine's.
#pragma once

#include <span>
#include <vector>

#include "test/gpu/fake/controls.h"
#include "test/gpu/program_api.h"

namespace pinion::test {

bool uses_real_gpu();
// Loads the driver, so that the provider finds the same one. These and the rest throw if a call fails.
const cuda::ProgramApi& driver();
fake_cuda::Controls& fake();
void check(cuda::Result result, int line = __builtin_LINE(), const char* file = __builtin_FILE());
// Initialises CUDA, and makes the GPU's primary context current.
void use_gpu(int device = 0);
size_t free_gpu_bytes();

enum class Place : uint8_t { host, ordinary, managed, pooled, virtual_memory };
const char* name_of(Place place);

// Memory of any kind, which the CPU reaches only through these calls.
class Allocation {
 public:
  Allocation(Place where, size_t bytes, int device = 0);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  [[nodiscard]] uint8_t* data() const { return reinterpret_cast<uint8_t*>(address_); }
  // Like cudaMemcpy, it may return before the bytes have landed.
  void put(std::span<const uint8_t> bytes, size_t offset = 0) const;
  [[nodiscard]] std::vector<uint8_t> get() const;
  // Puts new memory behind one chunk of virtual memory.
  void remap(size_t chunk) const;

  const Place place;
  const size_t size;

 private:
  void map(size_t chunk) const;
  [[nodiscard]] size_t chunks() const;

  int device_;
  std::vector<uint8_t> host_;
  cuda::Pointer address_ = 0;
};

// Starts a kernel in the default stream that ends once the four bytes at `word` are not all 0.
void spin_until_set(const void* word);

}  // namespace pinion::test
