// The verbs link of one endpoint: polls its completion queue and hands out what it finds.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "link/verbs/queue/cq_events.h"
#include "link/verbs/session/session.h"
#include "link/verbs/verbs_domain.h"

namespace pinion::verbs {

class VerbsLink final : public Link {
 public:
  // Holds the port of `name`; port 0 is replaced by a free one. The rest outlives the link. Throws Error.
  VerbsLink(Device& device, RegistrationCache& cache, const Adapter& adapter, Address& name,
            const Settings& settings);
  ~VerbsLink() override;
  VerbsLink(const VerbsLink&) = delete;
  VerbsLink& operator=(const VerbsLink&) = delete;

  // Pins the buffers and makes the queues, which otherwise start() does. Throws Error.
  void allocate();

  [[nodiscard]] LinkKind kind() const noexcept override { return LinkKind::verbs; }
  [[nodiscard]] bool reaches_other_nodes() const noexcept override { return true; }
  void flush() noexcept override { context_->sends.submit_batch(); }
  void request_rma_notices() noexcept override { features_ |= counts_rma; }
  void set_context(uint16_t context) noexcept override { endpoint_context_ = context; }
  void start(LinkListener& listener, TrafficStats& stats) override;
  [[nodiscard]] Channel* connect(const Address& address) override;
  bool poll() noexcept override;
  void tick(uint64_t now) noexcept override;
  [[nodiscard]] bool needs_tick() const noexcept override;
  [[nodiscard]] int wait_fd() override;
  [[nodiscard]] bool prepare_sleep() noexcept override;
  void end_sleep() noexcept override;
  [[nodiscard]] bool has_unsent() const noexcept override;

 private:
  Session& session_with(const Address& address);
  void on_completion(LinkContext& context, const ibv_wc& completion) noexcept;
  void on_other_completion(const ibv_wc& completion, ConnectedQp* qp) noexcept;
  void take_events() noexcept;
  ConnectedQp* qp_for(const ConnectionEvent& event) noexcept;
  void run_tasks() noexcept;
  void close_gracefully() noexcept;

  Connector connector_;
  std::unique_ptr<LinkContext> context_;
  std::unordered_map<Address, Session, AddressHash> sessions_;
  std::optional<CqEvents> cq_events_;  // from start() until the link closes
  uint16_t features_ = offered_features;
  uint16_t endpoint_context_ = 0;
  int wait_fd_ = -1;
  Device& device_;
  RegistrationCache& cache_;
  const Adapter& adapter_;
  const Settings& settings_;
  const Address name_;
};

}  // namespace pinion::verbs
