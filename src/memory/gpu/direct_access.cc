#include "memory/gpu/direct_access.h"

#include <array>
#include <cerrno>

#include "base/os/system.h"
#include "observe/log.h"

namespace pinion {

int DirectAccess::pin(Range range, Dmabuf dmabuf, Access access, Pin& pin) noexcept {
  std::unique_ptr<Registration> made(new (std::nothrow) Registration{.range = range, .access = access});
  if (!made) return ENOMEM;
  if (const int error = registrar_.pin(range, dmabuf, access, made->keys)) return error;
  made->device = &registrar_;
  pin = Pin(made.release());
  return 0;
}

int DirectAccess::pin_by(Method method, Gpu& gpu, GpuContext& context, Range range, Access access,
                         Pin& pinned) noexcept {
  if (method != Method::dmabuf) return method == Method::none ? EOPNOTSUPP : pin(range, {}, access, pinned);
  const Range pages = range.whole_pages();
  const FileDescriptor file = gpu.export_dmabuf(context, pages);
  return file ? pin(range, {file.get(), range.start - pages.start}, access, pinned) : EOPNOTSUPP;
}

int DirectAccess::pin(Gpu& gpu, GpuContext& context, Range range, Access access, Pin& pinned) noexcept try {
  return pin_by(verdict(gpu, context).method, gpu, context, range, access, pinned);
} catch (const std::bad_alloc&) {
  return ENOMEM;
}

// A registration can succeed where the PCIe fabric then drops or misroutes the traffic, so bytes go both
// ways. Returns what failed, or nothing.
std::string DirectAccess::self_test(Method method, Gpu& gpu, GpuContext& context) {
  static constinit std::mutex scratch_mutex;  // other adapters test on the same memory
  const std::lock_guard lock(scratch_mutex);
  std::byte* memory = gpu.scratch(context);
  if (memory == nullptr) return "the GPU has no memory for the test";
  const Range range = Range::of(memory, Gpu::scratch_bytes);
  if (method == Method::dmabuf && !gpu.export_dmabuf(context, range.whole_pages()))
    return "the GPU's driver exports none";
  Pin pinned;
  if (const int error = pin_by(method, gpu, context, range, Access::local_write, pinned))
    return fmt::format("the adapter cannot register it ({})", error_text(error));

  std::array<uint64_t, 512> sent{};
  std::array<uint64_t, 512> seen{};
  const auto renew = [&sent] {
    uint64_t word = random_u64();
    for (uint64_t& each : sent) each = word++;
  };
  const uint32_t lkey = pinned.keys().lkey;
  renew();
  int error = gpu.copy(context, memory, sent.data(), sizeof sent);
  if (error == 0) error = registrar_.read(std::as_writable_bytes(std::span(seen)), range.start, lkey);
  if (error == 0 && seen != sent) return "the adapter read wrong bytes";
  renew();
  if (error == 0) error = registrar_.write(range.start, lkey, std::as_bytes(std::span(sent)));
  if (error == 0)
    error = registrar_.read(std::as_writable_bytes(std::span(seen).first(1)), range.start, lkey);
  if (error == 0) error = gpu.copy(context, seen.data(), memory, sizeof seen);
  if (error != 0) return fmt::format("a loopback transfer failed ({})", error_text(error));
  return seen == sent ? "" : "the adapter's writes did not arrive";
}

const DirectAccess::Verdict& DirectAccess::verdict(Gpu& gpu, GpuContext& context) {
  const std::lock_guard lock(mutex_);
  if (const auto known = verdicts_.find(context.device); known != verdicts_.end()) return known->second;
  Verdict verdict{Method::dmabuf};
  if (const std::string failure = self_test(Method::dmabuf, gpu, context); !failure.empty()) {
    verdict = {Method::peer_memory, "dmabuf: " + failure};
    if (const std::string next = self_test(Method::peer_memory, gpu, context); !next.empty()) {
      verdict = {Method::none, verdict.reason + "; peer memory: " + next};
      PINION_INFO("traffic of GPU {} between nodes is staged: {}", context.device, verdict.reason);
    }
  }
  return verdicts_.emplace(context.device, std::move(verdict)).first->second;
}

}  // namespace pinion
