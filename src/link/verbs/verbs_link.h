// The verbs link of one endpoint: polls the completion queue of each rail, and hands out what it finds.
#pragma once

#include <memory>
#include <unordered_map>

#include "base/os/wait_set.h"
#include "link/verbs/session/remote.h"

namespace pinion::verbs {

class VerbsLink final : public Link {
 public:
  // Holds the port of `name`; port 0 is replaced by a free one. `ports` begins with the home rail's. Both it
  // and `settings` outlive the link. Throws Error.
  VerbsLink(std::deque<RailDevice>& ports, Address& name, const Settings& settings);
  ~VerbsLink() override;

  // Pins the buffers and makes the queues, which otherwise start() does. Throws Error.
  void allocate();

  [[nodiscard]] LinkKind kind() const noexcept override { return LinkKind::verbs; }
  [[nodiscard]] bool reaches_other_nodes() const noexcept override { return true; }
  void flush() noexcept override;
  void request_rma_notices() noexcept override { features_ |= counts_rma; }
  void set_context(uint16_t context) noexcept override { endpoint_context_ = context; }
  void set_tos(uint8_t tos) noexcept override { connector_.set_tos(tos); }
  void count_rails_in(std::span<RailStats, max_rails> stats) noexcept override { rail_stats_ = stats; }
  void start(LinkListener& listener, TrafficStats& stats) override;
  [[nodiscard]] Channel* connect(const Address& address) override;
  bool poll() noexcept override;
  [[nodiscard]] Surplus surplus() const noexcept override;
  void tick(uint64_t now) noexcept override;
  [[nodiscard]] bool needs_tick() const noexcept override;
  [[nodiscard]] int wait_fd() override;
  [[nodiscard]] bool prepare_sleep() noexcept override;
  void end_sleep() noexcept override;
  [[nodiscard]] bool has_unsent() const noexcept override;

 private:
  void add_spare_rail(RailDevice& port, size_t allowance_bytes);
  Remote& remote_at(const Address& address);
  void on_completion(Rail& rail, const ibv_wc& completion) noexcept;
  void on_other_completion(Rail& rail, const ibv_wc& completion, ConnectedQp* qp) noexcept;
  bool poll(Rail& rail) noexcept;
  void take_events() noexcept;
  ConnectedQp* qp_for(const ConnectionEvent& event) noexcept;
  void run_tasks() noexcept;
  void close_gracefully() noexcept;

  Connector connector_;
  LinkContext context_;
  uint32_t rails_in_use_ = 0;  // a bit for each spare rail that has queue pairs; the others are not polled
  Rail* home_ = nullptr;
  std::unordered_map<Address, Remote, AddressHash> remotes_;
  uint8_t features_ = offered_features;
  uint16_t endpoint_context_ = 0;
  std::optional<WaitSet> wait_set_;
  std::span<RailStats> rail_stats_;
  std::vector<RailStats> own_rail_stats_;  // unless the listener has given some
  std::deque<RailDevice>& ports_;
  const Address name_;
};

}  // namespace pinion::verbs
