// What all fid objects share: their life cycle, and the shims that keep exceptions from the host program.
#pragma once

#include <rdma/fabric.h>
#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <type_traits>

#include "base/error.h"
#include "base/os/cancel_state.h"
#include "observe/log.h"

namespace pinion {

// A caller's mistake or probe. Its code says enough, so its reason is logged at info level only.
class Refusal : public Error {
 public:
  using Error::Error;
};

inline void require(bool condition, int code, const char* reason) {
  if (!condition) throw Refusal(code, reason);
}

// Logs the exception being handled, and returns its negative FI_E code.
[[gnu::cold]] int report_exception(LogSite& site) noexcept;

// Each instantiation counts its own warnings.
template <class Body>
[[gnu::always_inline]] inline auto without_exceptions(Body body) noexcept -> decltype(body()) {
  using Result = decltype(body());
  try {
    return body();
  } catch (...) {
    static LogSite site{"libfabric call", 0};
    const int code = report_exception(site);
    if constexpr (std::is_signed_v<Result>) {
      return code;
    } else {
      return Result();
    }
  }
}

// Runs `body` at the boundary to C.
template <class Body>
auto shielded(Body body) noexcept -> decltype(body()) {
  const Uncancellable uncancellable;
  return without_exceptions(body);
}

// T derives from the fid_* struct T::Fid, which `handle` points to or to the start of.
template <class T>
T& object_of(void* handle) noexcept {
  return static_cast<T&>(*static_cast<typename T::Fid*>(handle));
}

// Fills the slot of a transfer or a poll in an ops table: `.read = FastShim<&Cq::read>::call`.
template <auto Method>
struct FastShim;

template <class R, class T, class... A, bool Noexcept, R (T::*Method)(A...) noexcept(Noexcept)>
struct FastShim<Method> {
  template <class Handle>
  static R call(Handle* handle, A... args) noexcept {
    return without_exceptions([&] { return (object_of<T>(handle).*Method)(args...); });
  }
};

// The same, for a function whose first parameter is the object.
template <class R, class T, class... A, bool Noexcept, R (*Function)(T&, A...) noexcept(Noexcept)>
struct FastShim<Function> {
  template <class Handle>
  static R call(Handle* handle, A... args) noexcept {
    return without_exceptions([&] { return Function(object_of<T>(handle), args...); });
  }
};

// Fills any other slot, and holds off pthread_cancel for the whole call.
template <auto Method>
struct Shim {
  template <class R, class... A>
  static R call(A... args) noexcept {
    const Uncancellable uncancellable;
    return FastShim<Method>::call(args...);
  }
};

// For a call that sleeps. pthread_cancel unwinds through it, and aborts the process at a noexcept function
// or at a handler that catches everything.
template <auto Method>
struct BlockingShim;

template <class R, class T, class... A, R (T::*Method)(A...)>
struct BlockingShim<Method> {
  template <class Handle>
  static R call(Handle* handle, A... args) {
    try {
      return (object_of<T>(handle).*Method)(args...);
    } catch (const std::exception&) {
      static LogSite site{"libfabric call", 0};
      return report_exception(site);
    }
  }
};

template <class R, class... A>
R unsupported(A... /*arguments*/) noexcept {
  return -FI_ENOSYS;
}

class Object {
 public:
  Object();
  virtual ~Object() = default;

  int close();

 protected:
  // The first half of closing: whatever needs a lock, or the derived object whole.
  virtual void release() {}

 private:
  template <class T>
  friend class Use;

  std::atomic<size_t> users_{0};
  pid_t creator_;
};

// Keeps an object from being closed: fi_close gives FI_EBUSY while a Use of it lives.
template <class T>
class Use {
 public:
  Use() = default;
  explicit Use(T& object) noexcept : object_(&object) { ++object.users_; }

  explicit operator bool() const noexcept { return object_ != nullptr; }
  [[nodiscard]] T* get() const noexcept { return object_.get(); }
  T* operator->() const noexcept { return get(); }
  T& operator*() const noexcept { return *object_; }

 private:
  struct Drop {
    void operator()(T* object) const noexcept { --object->users_; }
  };
  std::unique_ptr<T, Drop> object_;
};

// fi_open_ops, which gives the same table for every object.
int open_extension(fid* handle, const char* name, uint64_t flags, void** ops, void* context) noexcept;

// The base of the class T behind the libfabric struct F.
template <class T, class F, size_t Class>
class FidObject : public Object, public F {
 public:
  using Fid = F;

  // Null unless `handle` is one of ours, and a T.
  static T* from(struct fid* handle) noexcept {
    return handle != nullptr && handle->ops == &fid_ops ? &object_of<T>(handle) : nullptr;
  }
  template <class Other>
  static T* from(Other* handle) noexcept {
    return from(handle != nullptr ? &handle->fid : nullptr);
  }

  virtual int bind(struct fid* /*other*/, uint64_t /*flags*/) { return -FI_ENOSYS; }
  virtual int control(int /*command*/, void* /*argument*/) { return -FI_ENOSYS; }

 protected:
  explicit FidObject(void* context) : F{} { this->fid = {Class, context, &fid_ops}; }

 private:
  static int close_fid(T& object) { return object.close(); }

  static inline fi_ops fid_ops{.size = sizeof(fi_ops),
                               .close = Shim<&close_fid>::call,
                               .bind = Shim<&FidObject::bind>::call,
                               .control = Shim<&FidObject::control>::call,
                               .ops_open = open_extension,
                               .ops_set = unsupported};
};

// The body of every fi_*_open: T's constructor takes the parent, the attributes and the context.
template <class T, class Parent, class Attributes>
int open_object(Parent& parent, Attributes* attributes, typename T::Fid** opened, void* context) {
  require(attributes != nullptr && opened != nullptr, FI_EINVAL, "an object needs attributes and a place");
  *opened = new T(parent, *attributes, context);
  return 0;
}

}  // namespace pinion
