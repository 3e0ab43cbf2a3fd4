// What one link has on one port: a completion queue, buffers, and the queue pairs that use them.
#pragma once

#include <atomic>
#include <optional>
#include <unordered_map>

#include "link/verbs/queue/cq_events.h"
#include "link/verbs/queue/rail_device.h"
#include "link/verbs/queue/receive_pool.h"
#include "link/verbs/queue/send_queue.h"

namespace pinion::verbs {

class ConnectedQp;
class Rail;

// Finds the queue pair of a completion. It remembers the last one, since completions come in runs.
class QpTable {
 public:
  [[nodiscard]] ConnectedQp* find(uint32_t number) noexcept {
    return number == recent_number_ ? recent_ : look_up(number);
  }
  [[nodiscard]] bool empty() const noexcept { return by_number_.empty(); }
  // Throws bad_alloc.
  void add(uint32_t number, ConnectedQp& qp) { by_number_[number] = &qp; }
  void remove(uint32_t number) noexcept;

 private:
  ConnectedQp* look_up(uint32_t number) noexcept;

  std::unordered_map<uint32_t, ConnectedQp*> by_number_;
  uint32_t recent_number_ = 0;
  ConnectedQp* recent_ = nullptr;
};

// As DeviceObserver, for all the rails of a link.
class RailObserver {
 public:
  virtual void on_last_receive(uint32_t key) noexcept = 0;
  virtual void on_queue_pair_fault(uint32_t key, const char* what) noexcept = 0;
  // Called once for a rail, on any thread.
  virtual void on_rail_failed(const Rail& rail) noexcept = 0;

 protected:
  ~RailObserver() = default;
};

class Rail final : public DeviceObserver {
 public:
  // Rail 0 is the home rail. `address` is one of the port's. Throws Error.
  Rail(RailDevice& rail_device, uint8_t number, const Address& address, const Sizing& sizes,
       RailObserver& observer);

  // Why its device will never work again, or null.
  [[nodiscard]] const char* failure() const noexcept { return failure_.load(); }
  // True for the first caller only.
  bool mark_failed(const char* what) noexcept;
  [[nodiscard]] bool reaches_directly(const Address& peer) const noexcept;

  void count_in(TrafficStats& traffic, RailStats& stats) noexcept;
  void note_break() noexcept;
  void note_working() noexcept { set_state(RailState::working); }
  void note_resumption() noexcept { stats_->resumptions.add(); }
  void set_state(RailState state) noexcept;

  void on_last_receive(uint32_t key) noexcept override { observer_.on_last_receive(key); }
  void on_queue_pair_fault(uint32_t key, const char* what) noexcept override {
    observer_.on_queue_pair_fault(key, what);
  }
  void on_fatal(const char* what) noexcept override {
    if (mark_failed(what)) observer_.on_rail_failed(*this);
  }

  RailDevice& port;
  const uint8_t index;
  Address name;  // where it listens; fixed once the connector has the rail
  const Sizing sizing;
  CqPoller cq{port.device, sizing.cq_entries(), *this};
  ReceivePool receives{port.device, port.cache, sizing, *this};
  SendPool sends{port.cache, sizing};
  QpTable qps;
  std::optional<CqEvents> cq_events;  // while the link runs

 private:
  RailObserver& observer_;
  std::atomic<const char*> failure_{nullptr};
  RailStats* stats_ = nullptr;
};

}  // namespace pinion::verbs
