#include "engine/rma/rma_target.h"

#include "engine/rma/atomic_ops.h"
#include "memory/mappings.h"

namespace pinion {
namespace {

// An initiator counts a read as answered a moment before its `done` reaches us.
constexpr size_t max_transfers = 2 * wire::max_unanswered;

std::byte* memory_at(uint64_t address) noexcept {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

bool is_valid(const wire::Atomic& header, size_t payload_bytes) noexcept {
  if (header.datatype > FI_UINT128 || header.op > FI_MSWAP) return false;
  const auto datatype = static_cast<fi_datatype>(header.datatype);
  const auto op = static_cast<fi_op>(header.op);
  const AtomicForm form =
      (header.prefix.flags & wire::flag::fetch) != 0 ? AtomicForm::fetch : AtomicForm::base;
  return atomic_supported(datatype, op, is_comparison(op) ? AtomicForm::compare : form) &&
         header.run_bytes <= wire::max_reply_bytes &&
         header.run_bytes % atomic_element_bytes(datatype) == 0 && header.offset <= header.length &&
         header.run_bytes <= header.length - header.offset &&
         payload_bytes == atomic_arrays(op) * header.run_bytes;
}

// An access that is bad from the start should change nothing. Within one page, the fault guard sees to that.
bool is_backed(uint64_t address, size_t length, Access access) noexcept {
  const Range range = Range::of(address, length);
  const Range pages = range.whole_pages();
  return range.size() == length &&
         (pages.size() <= page_bytes() || is_usable(pages, allows(access, Access::remote_write)));
}

// Atomic towards every other atomic that this process serves, but not towards its kernels.
template <class Apply>
[[gnu::noinline]] bool apply_on_device(BufferView target, size_t offset, size_t bytes, bool modifies,
                                       Apply apply) noexcept {
  alignas(16) std::array<std::byte, wire::max_reply_bytes> staged;  // NOLINT(*-member-init): filled next
  const std::lock_guard lock(device_atomics_mutex());
  if (!try_copy_in(staged.data(), target, offset, bytes)) return false;
  apply(staged.data());
  return !modifies || try_copy_out(target, offset, {staged.data(), bytes});
}

}  // namespace

// The table of chosen keys has a lock that all engines share, so each remembers what it has found there.
const Region* RmaTarget::find_region(uint64_t key) noexcept {
  if (!regions_.mode().chosen_keys) return regions_.find(key);
  uint64_t& recent = recent_regions_[(key ^ key >> 32) * 0x9e3779b97f4a7c15 >> (64 - recent_region_bits)];
  const Region* region = regions_.find(recent);
  if (region != nullptr && region->chosen_key == key) [[likely]]
    return region;
  region = regions_.find_published(key);
  if (region != nullptr) recent = region->key;
  return region;
}

std::optional<RmaTarget::Range> RmaTarget::authorise(const wire::Window& window, Access access) noexcept {
  const Region* region = denies_all_ ? nullptr : find_region(window.key);
  if (region != nullptr && allows(region->access, access) && window.address >= region->remote_address) {
    const uint64_t offset = window.address - region->remote_address;
    const uint64_t address = region->address + offset;
    // A region may span the whole address space, but to copy through a null pointer is undefined.
    if (address != 0 && offset <= region->length && window.length <= region->length - offset &&
        (region->backing != Backing::sparse || is_backed(address, window.length, access))) {
      return Range{region, memory_at(address), window.length};
    }
  }
  // An access of no bytes needs no key, as on an adapter.
  return window.length == 0 ? std::optional(Range{}) : std::nullopt;
}

bool RmaTarget::on_key_query(Peer& peer, const wire::Amount& header) noexcept {
  using Answer = wire::KeyAnswer;
  Answer answer{{wire::Kind::key_answer}, {.key = header.value}};
  if (const Region* region = find_region(header.value)) {
    answer.region = {region->remote_address, header.value, region->length};
    answer.bits = Answer::exists;
    if (RegionKey::decode(region->key).counted) answer.bits |= Answer::counted;
    if (const Lease* lease = region->lease.get(); lease != nullptr && !lease->is_revoked()) {
      answer.base = lease->keys.base;
      answer.rkey = lease->keys.rkey;
      if (allows(region->access, Access::remote_read)) answer.bits |= Answer::readable;
      if (allows(region->access, Access::remote_write)) answer.bits |= Answer::writable;
    }
  }
  outbox_.send_control(peer, answer);
  return true;
}

[[gnu::flatten]] bool RmaTarget::on_write(Peer& peer, const wire::Write& header,
                                          wire::Bytes payload) noexcept {
  const auto range = authorise({header.address, header.key, payload.size()}, Access::remote_write);
  bool copied = false;
  wire::Outcome outcome = wire::Outcome::denied;
  if (range && touch(range->region, [&] { copied = try_copy_out(range->buffers().view(), 0, payload); }))
    outcome = copied ? wire::Outcome::success : wire::Outcome::failed;
  if (outcome == wire::Outcome::success) report_write(peer, *range, header.prefix.flags, header.data);
  outbox_.send_status(peer, wire::Kind::write_reply, header.request, outcome);
  return true;
}

// With an adapter, the transfers of this and of on_read are copies: the region is one that it cannot pin, and
// a read that it has started could not be stopped when the region closes.
bool RmaTarget::on_write_announce(Peer& peer, const wire::WriteAnnounce& header) noexcept {
  if (!is_valid(header.stream) || peer.target->transfers >= max_transfers) return false;
  const auto range = authorise({header.address, header.key, header.stream.length}, Access::remote_write);
  Sink* sink = range ? sinks_.make(peer, *this, range->buffers(), range->length) : nullptr;
  if (sink == nullptr) {
    outbox_.send_status(peer, wire::Kind::done, header.stream.source,
                        range ? wire::Outcome::failed : wire::Outcome::denied);
    return true;
  }
  ++peer.target.edit().transfers;
  sink->region = range->region;
  sink->data = header.data;
  sink->wire_flags = header.prefix.flags;
  sinks_.pull(*sink, header.stream, peer.outbox->channel->limits.direct_rma);
  return true;
}

bool RmaTarget::on_read(Peer& peer, const wire::Access& header) noexcept {
  if (peer.target->transfers >= max_transfers) return false;
  const auto range = authorise(header.window, Access::remote_read);
  if (range && range->length <= std::min<size_t>(peer.outbox->eager_bytes, wire::max_reply_bytes)) {
    answer_at_once(peer, header.sink, *range);
    return true;
  }
  Source* source = range ? sources_.make(peer, *this, range->buffers(), range->length) : nullptr;
  if (source == nullptr) {
    outbox_.send_status(peer, wire::Kind::abort, header.sink,
                        range ? wire::Outcome::failed : wire::Outcome::denied);
    return true;
  }
  ++peer.target.edit().transfers;
  source->region = range->region;
  const ChannelLimits& limits = peer.outbox->channel->limits;
  source->sink_on_gpu = (header.prefix.flags & wire::flag::on_gpu) != 0;
  const bool is_short = range->length <= limits.rendezvous_bytes && !source->device;
  sources_.answer(*source, header.sink, limits.direct_rma || is_short);
  return true;
}

void RmaTarget::answer_at_once(Peer& peer, uint64_t sink, const Range& range) noexcept {
  const wire::Data header{{wire::Kind::data}, sink};
  const Buffers from = range.buffers();
  bool faulted = false;
  if (from.is_on_device()) [[unlikely]] {
    std::array<std::byte, wire::max_reply_bytes> copy;  // NOLINT(*-member-init): filled before it is read
    if (!try_copy_in(copy.data(), from.view(), 0, range.length))
      return outbox_.send_status(peer, wire::Kind::abort, sink, wire::Outcome::failed);
    outbox_.send_control(peer, header, Buffers(copy.data(), copy.size()).view(), range.length);
  } else if (!may_fault(range.region)) {
    outbox_.send_control(peer, header, from.view(), range.length);
  } else if (!peer.outbox->backlog.empty() ||
             !Outbox::try_send_guarded(peer, header, from.view(), range.length, faulted)) {
    std::array<std::byte, wire::max_reply_bytes> copy;  // NOLINT(*-member-init): filled before it is read
    faulted = !FaultGuard::run([&] { copy_in(copy.data(), from.view(), 0, range.length); });
    if (!faulted) outbox_.send_control(peer, header, Buffers(copy.data(), copy.size()).view(), range.length);
  }
  if (faulted) return outbox_.send_status(peer, wire::Kind::abort, sink, wire::Outcome::denied);
  member_of(peer).completions.count_remote_access(true);
}

void RmaTarget::on_transfer_end(const Transfer& transfer, Failure failure) noexcept {
  --transfer.peer->target.edit().transfers;
  if (failure.error != 0) return;
  if (transfer.kind == RequestKind::source)
    return member_of(*transfer.peer).completions.count_remote_access(true);
  const auto& sink = static_cast<const Sink&>(transfer);
  report_write(*sink.peer, {sink.region, sink.buffers.start(), sink.length}, sink.wire_flags, sink.data);
}

bool RmaTarget::on_accessed(Peer& peer, const wire::Accessed& header) noexcept {
  const wire::Window& window = header.window;
  if ((header.prefix.flags & wire::flag::fetch) != 0) {
    member_of(peer).completions.count_remote_access(true);
  } else {
    const Region* region = find_region(window.key);
    const uint64_t address = region != nullptr ? region->locate(window.address) : 0;
    report_write(peer, {region, memory_at(address), window.length}, header.prefix.flags, header.data);
  }
  return true;
}

bool RmaTarget::on_atomic(Peer& peer, const wire::Atomic& header, wire::Bytes payload) noexcept {
  if (!is_valid(header, payload.size())) return false;
  const auto datatype = static_cast<fi_datatype>(header.datatype);
  const auto op = static_cast<fi_op>(header.op);
  const bool fetches = (header.prefix.flags & wire::flag::fetch) != 0;
  const bool modifies = op != FI_ATOMIC_READ;
  if (fetches && header.run_bytes + wire::header_room > peer.outbox->channel->limits.packet_bytes)
    return false;
  const auto range = authorise({header.address, header.key, header.length},
                               (fetches ? Access::remote_read : Access::local_read) |
                                   (modifies ? Access::remote_write : Access::local_read));
  std::array<std::byte, wire::max_reply_bytes> results;  // NOLINT(*-member-init): filled before it is read
  const auto apply = [&](std::byte* target) {
    apply_atomic(datatype, op, header.run_bytes / atomic_element_bytes(datatype), target, payload.data(),
                 is_comparison(op) ? payload.data() + header.run_bytes : nullptr,
                 fetches ? results.data() : nullptr);
  };
  if (range && range->kind() != MemoryKind::host) [[unlikely]] {
    if (!apply_on_device(range->buffers().view(), header.offset, header.run_bytes, modifies, apply)) {
      outbox_.send_status(peer, wire::Kind::atomic_reply, header.request, wire::Outcome::failed);
      return true;
    }
  } else if (!range || !touch(range->region, [&] { apply(range->start + header.offset); })) {
    end_interrupted_atomic();
    outbox_.send_status(peer, wire::Kind::atomic_reply, header.request, wire::Outcome::denied);
    return true;
  }
  if (header.offset + header.run_bytes == header.length) {
    if ((header.prefix.flags & wire::flag::has_data) != 0) report_data(peer, FI_ATOMIC, *range, header.data);
    member_of(peer).completions.count_remote_access(fetches);
    if (modifies && range->region != nullptr && range->region->counter != nullptr)
      range->region->counter->add(1);
  }
  outbox_.send_control(peer, wire::Status{{wire::Kind::atomic_reply}, header.request, wire::Outcome::success},
                       Buffers(results.data(), results.size()).view(), fetches ? header.run_bytes : 0);
  return true;
}

void RmaTarget::report_write(const Peer& peer, const Range& range, uint8_t wire_flags,
                             uint64_t data) noexcept {
  if ((wire_flags & wire::flag::has_data) != 0) report_data(peer, FI_RMA, range, data);
  member_of(peer).completions.count_remote_access(false);
  if (range.region != nullptr && range.region->counter != nullptr) range.region->counter->add(1);
}

void RmaTarget::report_data(const Peer& peer, uint64_t flags, const Range& range, uint64_t data) noexcept {
  member_of(peer).completions.notify({nullptr, flags | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, range.length,
                                      range.start, data, 0, peer.identity->source->identity->index},
                                     peer);
}

}  // namespace pinion
