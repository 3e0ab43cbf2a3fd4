#include "base/os/cuda_api.h"

#include <dlfcn.h>

namespace pinion::cuda {
namespace {

struct Library {
  Library() {
    // It is never unloaded: the program may be using it too.
    void* handle = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) {
      problem = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread
      return;
    }
    const auto find = [&]<class Function>(Function*& function, const char* symbol) {
      function = reinterpret_cast<Function*>(dlsym(handle, symbol));
      if (function == nullptr && problem.empty())
        problem = std::string("libcuda.so.1 lacks ") + symbol + ", so it is older than CUDA 12.1";
    };
#define PINION_FIND(member, symbol, parameters) find(api.member, #symbol);
    PINION_CUDA_CALLS(PINION_FIND)
#undef PINION_FIND
  }

  Api api;
  std::string problem;
};

const Library& library() {
  static const auto* loaded = new Library;  // outlives the threads that may use it during exit
  return *loaded;
}

}  // namespace

const char* Api::name_of(Result result) const noexcept {
  const char* name = nullptr;
  return error_name(result, &name) == success && name != nullptr ? name : "an unknown CUDA error";
}

const Api* driver() noexcept { return library().problem.empty() ? &library().api : nullptr; }

const std::string& driver_problem() noexcept { return library().problem; }

}  // namespace pinion::cuda
