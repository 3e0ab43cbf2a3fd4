#include "engine/protocol.h"

namespace pinion {
namespace {

// An initiator counts a read as answered a moment before its `done` reaches us.
constexpr size_t max_served = 2 * wire::max_unanswered;

Buffers buffers_of(const Region& region, const wire::Window& window) noexcept {
  Buffers buffers;
  buffers.assign(memory_at(region.locate(window.address)), window.length);
  return buffers;
}

}  // namespace

const Region* Protocol::authorise(const wire::Window& window, Access access) const noexcept {
  const Region* region = regions_.find_remote(window.key);
  if (region == nullptr || !allows(region->access, access) || window.address < region->remote_address())
    return nullptr;
  const uint64_t offset = window.address - region->remote_address();
  return offset <= region->length && window.length <= region->length - offset ? region : nullptr;
}

// An access of no bytes needs no key, as on an adapter.
bool Protocol::on_write(Peer& peer, const wire::Write& header, Bytes payload) noexcept {
  wire::Window window{header.address, header.key, payload.size()};
  const Region* region = authorise(window, Access::remote_write);
  const bool allowed = region != nullptr || payload.empty();
  if (allowed) {
    if (region != nullptr) window.address = region->locate(window.address);
    copy_bytes(memory_at(window.address), payload.data(), payload.size());
    report_write(peer, region, header.prefix.flags, window, header.data);
  }
  send_status(peer, wire::Kind::write_reply, header.request,
              allowed ? wire::Outcome::success : wire::Outcome::denied);
  return true;
}

// With an adapter, these transfers are copies: the region is one that it cannot pin, and a read that it has
// started could not be stopped when the region closes.
bool Protocol::on_write_announce(Peer& peer, const wire::WriteAnnounce& header) noexcept {
  if (!is_valid(header.stream) || peer.served >= max_served) return false;
  const wire::Window window{header.address, header.key, header.stream.length};
  const Region* region = authorise(window, Access::remote_write);
  Sink* sink = region != nullptr ? new_sink(peer, buffers_of(*region, window), window.length) : nullptr;
  if (sink == nullptr) {
    send_status(peer, wire::Kind::done, header.stream.source,
                region == nullptr ? wire::Outcome::denied : wire::Outcome::failed);
    return true;
  }
  ++peer.served;
  sink->region = region;
  sink->data = header.data;
  sink->wire_flags = header.prefix.flags;
  pull_stream(*sink, header.stream, peer.channel->limits.direct_rma);
  return true;
}

bool Protocol::on_read(Peer& peer, const wire::Access& header) noexcept {
  const wire::Window& window = header.window;
  if (peer.served >= max_served) return false;
  const Region* region = authorise(window, Access::remote_read);
  if (region == nullptr && window.length != 0) {
    send_status(peer, wire::Kind::abort, header.sink, wire::Outcome::denied);
    return true;
  }
  if (window.length <= std::min<size_t>(peer.eager_bytes, wire::max_reply_bytes)) {
    const uint64_t address = region != nullptr ? region->locate(window.address) : 0;
    send_control(peer, wire::Data{{wire::Kind::data}, header.sink}, {memory_at(address), window.length});
    count_remote_read();
    return true;
  }
  Source* source = new_source(peer, buffers_of(*region, window), window.length);
  if (source == nullptr) {
    send_status(peer, wire::Kind::abort, header.sink, wire::Outcome::failed);
    return true;
  }
  ++peer.served;
  watch(peer);
  source->region = region;
  source->remote_id = header.sink;
  const ChannelLimits& limits = peer.channel->limits;
  if (limits.direct_rma || window.length <= limits.rendezvous_bytes) {
    start_copying(*source);
  } else {
    step(*source, RequestState::offering);
    offer_chunks(*source);
  }
  return true;
}

bool Protocol::on_accessed(Peer& peer, const wire::Accessed& header) noexcept {
  if ((header.prefix.flags & wire::flag::fetch) != 0) {
    count_remote_read();
  } else {
    report_write(peer, regions_.find_remote(header.window.key), header.prefix.flags, header.window,
                 header.data);
  }
  return true;
}

void Protocol::count_remote_read() const noexcept {
  if (bindings_.remote_reads != nullptr) bindings_.remote_reads->add(1);
}

void Protocol::report_write(const Peer& peer, const Region* region, uint8_t wire_flags,
                            const wire::Window& window, uint64_t data) const noexcept {
  if ((wire_flags & wire::flag::has_data) != 0) report_remote_data(peer, FI_RMA, window, data);
  if (bindings_.remote_writes != nullptr) bindings_.remote_writes->add(1);
  if (region != nullptr && region->counter != nullptr) region->counter->add(1);
}

void Protocol::report_remote_data(const Peer& peer, uint64_t flags, const wire::Window& window,
                                  uint64_t data) const noexcept {
  if (bindings_.receive_queue == nullptr) return;
  bindings_.receive_queue->push({nullptr, flags | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, window.length,
                                 memory_at(window.address), data, 0, peer.index});
}

void Protocol::region_closing(const Region& region) noexcept {
  const Failure denied = failure_of(wire::Outcome::denied);
  sinks_.for_each([&](Sink& sink) {
    if (sink.region != &region) return;
    for (unsigned lane = 0; lane < Transfer::lanes; ++lane) {
      if (sink.lane[lane].in_flight != 0) sink.peer->channel->cancel_read(token_of(sink, lane));
    }
    finish(sink, denied);
  });
  sources_.for_each([&](Source& source) {
    if (source.region != &region) return;
    send_status(*source.peer, wire::Kind::abort, source.remote_id, wire::Outcome::denied);
    finish(source, denied);
  });
  if (!attention_.empty()) serve_now();
}

}  // namespace pinion
