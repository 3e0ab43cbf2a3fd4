#include "engine/flow/outbox.h"

#include "base/os/fault_guard.h"

namespace pinion {

void Outbox::open(Peer& peer, Channel& channel, TrafficStats& traffic) noexcept {
  OutboxState& state = peer.outbox.edit();
  state.channel = &channel;
  state.traffic = &traffic;
  state.eager_bytes =
      std::min({channel.limits.eager_bytes, channel.limits.packet_bytes - uint32_t{wire::header_room},
                uint32_t{wire::max_segmented_bytes}});
  state.writable = true;
}

void Outbox::detach(Peer& peer) noexcept {
  OutboxState& state = peer.outbox.edit();
  state.channel = nullptr;
  state.fault = {};
  ++state.connection;
}

void Outbox::fail(Peer& peer, Failure failure) noexcept {
  if (!std::exchange(peer.outbox.edit().writable, false)) return;
  peer.outbox.edit().fault = failure;
  scheduler_.schedule(peer);
}

bool Outbox::try_send_guarded(Peer& peer, wire::Data header, BufferView from, size_t bytes,
                              bool& faulted) noexcept {
  std::byte* packet = peer.outbox->channel->room_for(sizeof header + bytes);
  if (packet == nullptr) return false;
  faulted =
      !FaultGuard::run([&] { write_payload(peer, packet + sizeof header, from, header.offset, bytes); });
  if (faulted) {
    std::memset(packet + sizeof header, 0, bytes);
    header.sink = 0;
  }
  FlowAccess::put_header(peer, packet, header);
  peer.outbox->channel->commit(sizeof header + bytes, {});
  return true;
}

bool Outbox::defer(Peer& peer, wire::Bytes header, BufferView from, size_t bytes) noexcept {
  std::byte* packet = peer.outbox.edit().backlog.push(header.size() + bytes);
  if (packet == nullptr) return false;
  copy_in(std::ranges::copy(header, packet).out, from, 0, bytes);
  scheduler_.schedule(peer);
  return true;
}

bool Outbox::send_backlog(Peer& peer) noexcept {
  OutboxState& state = peer.outbox.edit();
  for (; !state.backlog.empty(); state.backlog.pop()) {
    const wire::Bytes waiting = state.backlog.front();
    std::byte* packet = state.channel->reserve(waiting.size());
    if (packet == nullptr) return false;
    std::ranges::copy(waiting, packet);
    state.channel->commit(waiting.size(), {});
  }
  return true;
}

}  // namespace pinion
