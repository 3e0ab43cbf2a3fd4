// One port of an adapter, with a protection domain. Several threads may call it at once: its limits are fixed
// when it opens, and libibverbs is thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "config/settings.h"
#include "core/control_thread.h"
#include "device/descriptors.h"
#include "device/handles.h"
#include "device/queue_pair_share.h"
#include "memory/cache/registrar.h"

namespace pinion {

struct DeviceLimits {
  uint32_t cq_entries;
  uint32_t queue_depth;
  uint32_t shared_receives;            // 0 without a shared receive queue
  uint32_t write_pieces, read_pieces;  // scatter-gather entries of one work request
  uint32_t transfer_bytes;             // of one work request
  uint8_t reads_issued, reads_served;  // in flight on one queue pair
  bool blames_oldest;       // an error completion names the oldest request that has had no completion
  bool posts_by_write;      // its driver calls write(), a cancellation point, for each send
  bool has_subnet_manager;  // InfiniBand
  bool sends_through_ip;    // Soft-RoCE
  RegistrarLimits regions;
};

// Called on the control thread. An observer's address is the context of its completion and receive queues.
class DeviceObserver {
 public:
  // The queue pair takes no more buffers from the shared receive queue.
  virtual void on_last_receive(uint32_t key) noexcept = 0;
  virtual void on_queue_pair_fault(uint32_t key, const char* what) noexcept = 0;
  // None of the observer's queues will work again.
  virtual void on_fatal(const char* what) noexcept = 0;

 protected:
  ~DeviceObserver() = default;
};

struct QueuePairShape {
  ibv_cq* cq = nullptr;
  ibv_srq* srq = nullptr;
  uint32_t sends = 1;
  uint32_t receives = 1;  // without `srq`
  uint32_t pieces = 1;
  bool inline_data = false;
};

// IBV_ACCESS bits.
int access_flags(Access access) noexcept;

struct QueuePair {
  QpHandle handle;
  uint32_t inline_bytes = 0;
  QueuePairShare::Claim claim;
};

class Device final : public Registrar {
 public:
  static constexpr uint32_t max_inline_bytes = 256;

  // Throws Error.
  Device(const std::string& name, uint8_t port, RelaxedOrdering relaxed = RelaxedOrdering::automatic);

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] uint8_t port() const noexcept { return port_; }
  [[nodiscard]] ibv_pd* pd() const noexcept { return pd_.get(); }
  [[nodiscard]] const DeviceLimits& capacity() const noexcept { return limits_; }
  [[nodiscard]] const QueuePairShare& share() const noexcept { return share_; }

  [[nodiscard]] int pin(void* address, size_t length, Access access, MemoryKeys& keys) noexcept override;
  void unpin(const MemoryKeys& keys) noexcept override;
  [[nodiscard]] RegistrarLimits limits() const noexcept override { return limits_.regions; }

  // Each gives null, with errno set, on failure.
  [[nodiscard]] CompChannelHandle create_comp_channel() noexcept;
  [[nodiscard]] CqHandle create_cq(uint32_t entries, ibv_comp_channel* channel,
                                   DeviceObserver* observer) noexcept;
  [[nodiscard]] SrqHandle create_srq(uint32_t entries, DeviceObserver* observer) noexcept;
  // `key` names it to the observer of its completion queue.
  [[nodiscard]] QueuePair create_queue_pair(const QueuePairShape& shape, uint32_t key) noexcept;

  // Neither is called with a lock held that the observer takes.
  void add_observer(DeviceObserver& observer);
  void remove_observer(DeviceObserver& observer) noexcept;

 private:
  void allow_for_driver();
  void read_limits();
  void read_events() noexcept;

  std::string name_;
  uint8_t port_;
  RelaxedOrdering relaxed_;
  // Our own rather than librdmacm's, whose asynchronous events every library in the process would share.
  ContextHandle context_;
  KeptFromChildren commands_kept_;
  KeptFromChildren events_kept_;  // a child's copy would keep it in our epoll set after silence()
  PdHandle pd_;
  DeviceLimits limits_{};
  QueuePairShare share_;
  std::once_flag first_pin_;
  bool rdma_core_hides_pages_ = false;
  std::atomic<size_t> first_inline_trial_{0};
  std::mutex observers_mutex_;
  std::vector<DeviceObserver*> observers_;
  ControlWatch watch_;
};

}  // namespace pinion
