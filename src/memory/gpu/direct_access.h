// Whether and how one adapter reaches device memory, and the registrations that let it. Thread-safe.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "memory/gpu/device_registrar.h"
#include "memory/gpu/gpu.h"

namespace pinion {

class DirectAccess {
 public:
  enum class Method : uint8_t { none, dmabuf, peer_memory };
  struct Verdict {
    Method method = Method::none;
    std::string reason;  // why there is no better method
  };

  explicit DirectAccess(DeviceRegistrar& registrar) noexcept : registrar_(registrar) {}

  // The first call for a GPU runs the self-test. Throws bad_alloc.
  [[nodiscard]] const Verdict& verdict(Gpu& gpu, GpuContext& context);
  // Both register exactly this range, and return 0 or a positive errno.
  [[nodiscard]] int pin(Gpu& gpu, GpuContext& context, Range range, Access access, Pin& pin) noexcept;
  [[nodiscard]] int pin(Range range, Dmabuf dmabuf, Access access, Pin& pin) noexcept;

 private:
  [[nodiscard]] int pin_by(Method method, Gpu& gpu, GpuContext& context, Range range, Access access,
                           Pin& pin) noexcept;
  [[nodiscard]] std::string self_test(Method method, Gpu& gpu, GpuContext& context);

  DeviceRegistrar& registrar_;
  std::mutex mutex_;
  std::map<int, Verdict> verdicts_;  // by device
};

}  // namespace pinion
