// The external monitor: the host program reports unmaps, by report_unmap or the hooks of Open MPI or UCX.
#include <dlfcn.h>

#include <string>

#include "base/error.h"
#include "memory/monitor/patched_code.h"
#include "memory/monitor/self_test.h"
#include "observe/log.h"

namespace pinion {
namespace {

// Finds a function even in a library that was loaded privately, as Python loads MPI. The library then stays.
template <class Function>
Function* find_loaded(const char* library, const char* name) {
  const char* found = nullptr;
  for_each_loaded_object([&](const dl_phdr_info& object) {
    const std::string_view path = object.dlpi_name;
    if (found == nullptr && path.substr(path.rfind('/') + 1).starts_with(library)) found = object.dlpi_name;
  });
  void* handle = found != nullptr ? dlopen(found, RTLD_LAZY | RTLD_NOLOAD) : RTLD_DEFAULT;
  return reinterpret_cast<Function*>(dlsym(handle, name));
}

// Subscriptions are never cancelled: Open MPI's list is gone after MPI_Finalize, which a domain may outlive.
// Subscribing twice is harmless there.
bool subscribe_to_open_mpi(bool /*may_install*/) {
  using Callback = void(void* address, size_t length, void* data, bool from_allocator);
  auto* support_level = find_loaded<int()>("libopen-pal", "opal_mem_hooks_support_level");
  auto* subscribe = find_loaded<int(Callback*, void*)>("libopen-pal", "opal_mem_hooks_register_release");
  if (support_level == nullptr || subscribe == nullptr || support_level() == 0) return false;
  keep_this_library_loaded();
  subscribe([](void* address, size_t length, void*, bool) { report_unmap(address, length); }, nullptr);
  return true;
}

// UCX's hooks may overwrite another library's, so only the external monitor has it install them.
bool subscribe_to_ucx(bool may_install) {
  struct Unmapped {
    void* address;
    size_t length;
  };
  using Callback = void(int type, Unmapped* event, void* data);
  constexpr int vm_unmapped = 1 << 17;
  constexpr int no_install = 1 << 24;
  constexpr int priority = 1000;
  auto* subscribe = find_loaded<int(int, int, Callback*, void*)>("libucm.", "ucm_set_event_handler");
  auto* unsubscribe = find_loaded<void(int, Callback*, void*)>("libucm.", "ucm_unset_event_handler");
  if (subscribe == nullptr || unsubscribe == nullptr) return false;
  keep_this_library_loaded();
  Callback* callback = [](int, Unmapped* event, void*) { report_unmap(event->address, event->length); };
  unsubscribe(vm_unmapped, callback, nullptr);
  subscribe(vm_unmapped | (may_install ? 0 : no_install), priority, callback, nullptr);
  return true;
}

struct HostLibrary {
  const char* name;
  bool (*subscribe)(bool may_install);  // false if the library is not in use
};

constexpr HostLibrary host_libraries[] = {{"Open MPI", subscribe_to_open_mpi}, {"UCX", subscribe_to_ucx}};

}  // namespace

bool listen_to_host_libraries() {
  bool any = false;
  for (const HostLibrary& library : host_libraries) any = library.subscribe(false) || any;
  return any;
}

std::unique_ptr<Monitor> start_external_monitor() {
  std::string failures;
  for (const HostLibrary& library : host_libraries) {
    if (!library.subscribe(true)) continue;
    try {
      auto monitor = std::make_unique<HookMonitor>(MonitorChoice::external, std::vector<const uint8_t*>{});
      self_test(*monitor);
      PINION_INFO("unmaps are reported by the hooks of {}", library.name);
      return monitor;
    } catch (const Error& error) {
      failures += (failures.empty() ? "" : "; ") + std::string("with the hooks of ") + library.name + ", " +
                  error.what();
    }
  }
  if (!failures.empty())
    PINION_WARN("the external monitor relies on the program's own calls of report_unmap: {}", failures);
  return std::make_unique<Monitor>(MonitorChoice::external);
}

}  // namespace pinion
