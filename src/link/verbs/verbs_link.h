// The verbs link of one endpoint: polls its completion queue and hands out what it finds.
#pragma once

#include <array>
#include <memory>
#include <unordered_map>

#include "link/verbs/peer.h"
#include "link/verbs/verbs_domain.h"

namespace pinion::verbs {

class VerbsLink final : public Link {
 public:
  // Port 0 of `name` is replaced by a free one. Throws Error.
  VerbsLink(Device& device, RegistrationCache& cache, const Adapter& adapter, Address& name,
            const Settings& settings);
  ~VerbsLink() override;
  VerbsLink(const VerbsLink&) = delete;
  VerbsLink& operator=(const VerbsLink&) = delete;

  [[nodiscard]] LinkKind kind() const noexcept override { return LinkKind::verbs; }
  [[nodiscard]] bool reaches_other_nodes() const noexcept override { return true; }
  void flush() noexcept override { resources_->sends.submit_batch(); }
  void request_rma_notices() noexcept override { capabilities_ |= counts_rma; }
  void start(LinkListener& listener, TrafficStats& stats) override;
  [[nodiscard]] Channel* connect(const Address& address) override;
  bool poll() noexcept override;
  void tick(uint64_t now) noexcept override;
  [[nodiscard]] bool needs_tick() const noexcept override;
  [[nodiscard]] int wait_fd() override;
  [[nodiscard]] bool prepare_sleep() noexcept override;

 private:
  static constexpr int poll_batch = 16;

  Peer& peer_at(const Address& address);
  int fetch_completions() noexcept;
  void on_completion(const ibv_wc& completion) noexcept;
  void on_unusual_completion(const ibv_wc& completion) noexcept;
  void on_request_done(Lane& lane, RequestId id, ibv_wc_status status) noexcept;
  void read_news() noexcept;
  void adopt(const News& news) noexcept;
  void do_chores() noexcept;
  void say_goodbye() noexcept;

  Connector connector_;
  std::unique_ptr<Resources> resources_;
  std::unordered_map<Address, Peer, AddressHash> peers_;
  uint16_t capabilities_ = offered_features;
  int fetched_ = 0;  // completions that prepare_sleep found, for the next poll
  std::array<ibv_wc, poll_batch> completions_{};
};

}  // namespace pinion::verbs
