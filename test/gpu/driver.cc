#include "test/gpu/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace pinion::test {
namespace {

constexpr size_t chunk_bytes = cuda::virtual_chunk_bytes;

constexpr const char* spin_kernel = R"(
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 word) {
  .reg .u64 address;
  .reg .u32 value;
  .reg .pred unset;
  ld.param.u64 address, [word];
again:
  ld.volatile.u32 value, [address];
  setp.eq.u32 unset, value, 0;
  @unset bra again;
  ret;
}
)";

void* symbol(const char* name) {
  static void* const library = dlopen(uses_real_gpu() ? "libcuda.so.1" : PINION_FAKE_CUDA, RTLD_NOW);
  void* found = library != nullptr ? dlsym(library, name) : nullptr;
  if (found == nullptr) throw std::runtime_error(std::string("no driver with ") + name);
  return found;
}

}  // namespace

bool uses_real_gpu() {
  const char* choice = std::getenv("PINION_TEST_GPU");
  return choice != nullptr && std::string_view(choice) == "real";
}

const cuda::ProgramApi& driver() {
  static const cuda::ProgramApi api = [] {
    cuda::ProgramApi found;
#define FIND(member, name, parameters) found.member = reinterpret_cast<decltype(found.member)>(symbol(#name));
    PINION_CUDA_CALLS(FIND)
    PINION_CUDA_PROGRAM_CALLS(FIND)
#undef FIND
    return found;
  }();
  return api;
}

fake_cuda::Controls& fake() { return *static_cast<fake_cuda::Controls*>(symbol("fake_cuda")); }

void check(cuda::Result result, int line, const char* file) {
  if (result == cuda::success) return;
  throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": CUDA error " +
                           std::to_string(result));
}

void use_gpu(int device) {
  cuda::Context context = nullptr;
  check(driver().init(0));
  check(driver().primary_retain(&context, device));
  check(driver().context_set(context));
}

size_t free_gpu_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(driver().memory_info(&free, &total));
  return free;
}

const char* name_of(Place place) {
  return std::array{"host", "ordinary", "managed", "pooled", "virtual"}.at(static_cast<size_t>(place));
}

Allocation::Allocation(Place where, size_t bytes, int device) : place(where), size(bytes), device_(device) {
  if (place == Place::host) {
    host_.resize(size);
    address_ = cuda::pointer_to(host_.data());
  } else if (place == Place::ordinary) {
    check(driver().allocate(&address_, size));
  } else if (place == Place::managed) {
    check(driver().allocate_managed(&address_, size, cuda::attach_global));
  } else if (place == Place::pooled) {
    check(driver().allocate_pooled(&address_, size, nullptr));
    check(driver().context_synchronize());
  } else {
    check(driver().reserve(&address_, chunks() * chunk_bytes, 0, 0, 0));
    for (size_t chunk = 0; chunk < chunks(); ++chunk) map(chunk);
  }
}

Allocation::~Allocation() {
  if (place == Place::host) return;
  driver().context_synchronize();
  if (place == Place::virtual_memory) {
    for (size_t chunk = 0; chunk < chunks(); ++chunk)
      driver().unmap(address_ + chunk * chunk_bytes, chunk_bytes);
    driver().unreserve(address_, chunks() * chunk_bytes);
  } else {
    place == Place::pooled ? driver().free_pooled(address_, nullptr) : driver().free(address_);
  }
}

size_t Allocation::chunks() const { return (size + chunk_bytes - 1) / chunk_bytes; }

void Allocation::map(size_t chunk) const {
  const cuda::AllocationProperties properties{.location = {.id = device_}};
  const cuda::AccessDescription access{properties.location};
  cuda::Allocation memory = 0;
  check(driver().create(&memory, chunk_bytes, &properties, 0));
  check(driver().map(address_ + chunk * chunk_bytes, chunk_bytes, 0, memory, 0));
  check(driver().release(memory));
  check(driver().set_access(address_ + chunk * chunk_bytes, chunk_bytes, &access, 1));
}

void Allocation::remap(size_t chunk) const {
  check(driver().context_synchronize());
  check(driver().unmap(address_ + chunk * chunk_bytes, chunk_bytes));
  map(chunk);
}

void Allocation::put(std::span<const uint8_t> bytes, size_t offset) const {
  if (place != Place::host) return check(driver().to_device(address_ + offset, bytes.data(), bytes.size()));
  std::ranges::copy(bytes, data() + offset);
}

std::vector<uint8_t> Allocation::get() const {
  if (place == Place::host) return host_;
  std::vector<uint8_t> bytes(size);
  check(driver().to_host(bytes.data(), address_, size));
  return bytes;
}

void spin_until_set(const void* word) {
  cuda::Module module = nullptr;
  cuda::Kernel kernel = nullptr;
  void* argument = static_cast<void*>(&word);
  check(driver().load_module(&module, spin_kernel));
  check(driver().find_kernel(&kernel, module, "spin"));
  check(driver().launch(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, &argument, nullptr));
}

}  // namespace pinion::test
