// A verbs link with no engine above it, and a record of what it reports.
#pragma once

#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <stdexcept>
#include <vector>

#include "link/verbs/verbs_domain.h"
#include "test/sim/fake/world.h"

namespace pinion::sim {

class LinkUser final : public LinkListener {
 public:
  LinkUser(Process& process, uint16_t port) : name(process.node.ip), process_(process) {
    const RunAs scope(process_);
    domain_ = VerbsDomain::open({{.device = device_name, .addresses = {name}}},
                                {.link = LinkChoice::verbs, .monitor = MonitorChoice::external});
    name.port = port;
    link_ = domain_->open_link(name);
    link_->start(*this, stats_);
  }
  LinkUser(const LinkUser&) = delete;
  LinkUser& operator=(const LinkUser&) = delete;
  ~LinkUser() {
    const RunAs scope(process_);
    link_.reset();
    regions_.clear();
    domain_.reset();
  }

  // Runs `action` on the link as this process.
  auto call(auto action) {
    const RunAs scope(process_);
    return action(*link_);
  }
  void progress() {
    call([](Link& link) {
      link.poll();
      link.tick(now_ns());
    });
  }
  // Dials, unless there is a channel already.
  void connect(const Address& peer) {
    if (dialled_[peer.port] == nullptr && channel_to(peer) == nullptr) {
      dialled_[peer.port] = call([&](Link& link) { return link.connect(peer); });
    }
  }
  // Null unless it is open.
  Channel* channel_to(const Address& peer) { return open_[peer.port]; }
  static bool send(Channel& channel, uint64_t number, CommitOptions options = {}) {
    std::byte* packet = channel.room_for(sizeof number);
    if (packet == nullptr) return false;
    std::memcpy(packet, &number, sizeof number);
    channel.commit(sizeof number, options);
    return true;
  }
  // Opens `memory` to RMA for as long as the link lives.
  RemoteBuffer add_region(std::span<std::byte> memory) {
    const RunAs scope(process_);
    Pin& pin = regions_.emplace_back();
    const Access access = Access::local_write | Access::remote_read | Access::remote_write;
    if (domain_->cache().register_exact(memory.data(), memory.size(), access, pin) != 0)
      throw std::bad_alloc();
    return {reinterpret_cast<uintptr_t>(memory.data()), pin.keys().rkey};
  }

  Address name;
  size_t upcalls = 0;
  std::atomic<size_t> wake_requests = 0;
  std::map<uint16_t, std::vector<uint64_t>> received;  // by the sender's port
  std::vector<int> transfers, closings;                // their errors

 private:
  void on_opened(Channel& channel) noexcept override {
    ++upcalls;
    open_[channel.peer_address.port] = &channel;
  }
  void on_packet(Channel& channel, const std::byte* packet, size_t bytes) noexcept override {
    ++upcalls;
    std::memcpy(&received[channel.peer_address.port].emplace_back(), packet,
                std::min(bytes, sizeof(uint64_t)));
  }
  void on_confirmed(Channel& /*channel*/, uint32_t /*packets*/) noexcept override { ++upcalls; }
  void on_transfer(Channel& /*channel*/, uint64_t /*token*/, int error) noexcept override {
    ++upcalls;
    transfers.push_back(error);
  }
  void on_closed(Channel& channel, int error, std::string_view /*reason*/) noexcept override {
    ++upcalls;
    closings.push_back(error);
    open_[channel.peer_address.port] = dialled_[channel.peer_address.port] = nullptr;
  }
  void on_wake_request() noexcept override { wake_requests.fetch_add(1, std::memory_order_relaxed); }

  Process& process_;
  TrafficStats stats_;
  std::unique_ptr<VerbsDomain> domain_;
  std::unique_ptr<Link> link_;
  std::vector<Pin> regions_;
  std::map<uint16_t, Channel*> dialled_, open_;  // by the peer's port
};

// Two connected links, each on its own node.
struct LinkPair {
  explicit LinkPair(const Profile& profile)
      : first(world().spawn(world().add_node(profile)), 1),
        second(world().spawn(world().add_node(profile)), 2) {
    first.connect(second.name);
    run_until([this] {
      return first.channel_to(second.name) != nullptr && second.channel_to(first.name) != nullptr;
    });
    out = first.channel_to(second.name);
    in = second.channel_to(first.name);
  }

  void run_until(const std::function<bool()>& done) {
    for (const uint64_t end = world().now() + 60 * second_ns; !done();
         world().advance(100 * microsecond_ns)) {
      if (world().now() > end) throw std::runtime_error("it never happened");
      first.progress();
      second.progress();
    }
  }

  LinkUser first, second;
  Channel *out = nullptr, *in = nullptr;
};

}  // namespace pinion::sim
