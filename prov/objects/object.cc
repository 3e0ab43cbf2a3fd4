#include "prov/objects/object.h"

#include <unistd.h>

#include <cstring>

#include "prov/extension.h"

namespace pinion {

int report_exception(LogSite& site) noexcept {
  try {
    throw;
  } catch (const Refusal& refusal) {
    PINION_INFO("{}", refusal.what());
    return -refusal.code();
  } catch (const Error& error) {
    log_at(LogLevel::warn, site, "{}", error.what());
    return -error.code();
  } catch (const std::bad_alloc&) {
    PINION_WARN("out of memory");
    return -FI_ENOMEM;
  } catch (const std::exception& error) {
    log_at(LogLevel::warn, site, "unexpected failure: {}", error.what());
  } catch (...) {
    log_at(LogLevel::warn, site, "unexpected failure");
  }
  return -FI_EOTHER;
}

Object::Object() : creator_(getpid()) {}

int Object::close() {
  // A forked child shares connections and queues with its parent, and must leave them as they are.
  if (creator_ != getpid()) return 0;
  require(users_ == 0, FI_EBUSY, "cannot close an object that other open objects still use");
  release();
  delete this;
  return 0;
}

int open_extension(fid* /*handle*/, const char* name, uint64_t flags, void** ops,
                   void* /*context*/) noexcept {
  if (name == nullptr || std::strcmp(name, FI_PINION_OPS) != 0) return -FI_ENOSYS;
  if (flags != 0) return -FI_EBADFLAGS;
  if (ops == nullptr) return -FI_EINVAL;
  *ops = extension_ops();
  return 0;
}

}  // namespace pinion
