#include "test/sim/fake/nic.h"

#include <algorithm>

#include "test/sim/fake/handshake.h"

namespace pinion::sim {
namespace {

constexpr uint64_t packet_bytes = 4096;

template <class T>
void for_each(const Nic& nic, auto action) {
  const Exclusive exclusive;
  const RunAs simulator(nullptr);
  for (const Process* process : nic.node.processes) {
    if (process->dead()) continue;
    for (const auto& [serial, object] : process->objects) {
      if (auto* found = object->nic == &nic ? dynamic_cast<T*>(object) : nullptr) action(*found);
    }
  }
}

void announce(const Nic& nic, ibv_event_type type) {
  for_each<Context>(nic, [type](Context& context) { context.raise(type); });
}

}  // namespace

// Queue pairs take turns by the packet, so a single packet does not wait for long messages.
uint64_t Wire::reserve(uint64_t bytes, unsigned gigabits) {
  const uint64_t now = world().now();
  const uint64_t duration_ns = gigabits == 0 ? 0 : bytes * 8 / gigabits;
  free_ns_ = std::max(free_ns_, now) + duration_ns;
  if (bytes > packet_bytes) return free_ns_;
  return free_for_short_ns_ = std::max(free_for_short_ns_, now) + duration_ns;
}

void Nic::lose_carrier(bool reported) {
  has_carrier = false;
  if (reported && !std::exchange(port_is_down, true)) announce(*this, IBV_EVENT_PORT_ERR);
}

void Nic::restore_carrier() {
  has_carrier = true;
  if (std::exchange(port_is_down, false)) announce(*this, IBV_EVENT_PORT_ACTIVE);
}

void Nic::remove_address() {
  if (std::exchange(has_address, false) && !profile.is_infiniband) announce(*this, IBV_EVENT_GID_CHANGE);
}

void Nic::restore_address() {
  if (!std::exchange(has_address, true) && !profile.is_infiniband) announce(*this, IBV_EVENT_GID_CHANGE);
}

void Nic::remove(Removal how) {
  if (removed) return;
  announce(*this, IBV_EVENT_DEVICE_FATAL);
  removed = how;
  doom.reset();
  refuses_posts = !how.flushes && world().random.chance(0.5);
  for_each<QueuePair>(*this, [](QueuePair& pair) { pair.on_device_removal(); });
  for_each<CmId>(*this, [](CmId& id) { id.on_device_removal(); });
  for_each<CompletionChannel>(*this, [](CompletionChannel& channel) { channel.readiness.hang_up(); });
  for_each<Context>(*this, [](Context& context) { context.readiness.hang_up(); });
}

bool Nic::carries() const {
  return node.reachable && has_carrier && !removed && (has_address || profile.is_infiniband);
}

bool Nic::reaches(const Nic& far) const {
  return carries() && far.carries() && has_route_to(far.ip) && far.has_route_to(ip);
}

uint64_t Nic::send_to(Nic& far, uint64_t bytes) {
  bytes_sent += bytes;
  if (profile.gigabits == 0 && far.profile.gigabits == 0) return world().now();
  const uint64_t arrival_ns =
      std::max(out.reserve(bytes, profile.gigabits), far.in.reserve(bytes, far.profile.gigabits));
  world().wires_busy_until_ns = std::max(world().wires_busy_until_ns, arrival_ns);
  return arrival_ns;
}

Address Nic::link_local() const { return link_local_of(ip); }

Address link_local_of(const Address& ip) {
  return {.ip = {0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, ip.ip[0], ip.ip[1], ip.ip[2], ip.ip[3]},
          .family = AF_INET6};
}

}  // namespace pinion::sim
