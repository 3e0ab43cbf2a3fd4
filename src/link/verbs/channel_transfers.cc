// Bulk data: rendezvous reads and application RMA.
#include <algorithm>

#include "base/containers/pieces.h"
#include "base/error.h"
#include "base/os/system.h"
#include "link/verbs/channel.h"

namespace pinion::verbs {
namespace {

// A write up to this size is copied before the call returns.
constexpr size_t always_copied_bytes = 1024;
// After pinning has failed, this much is copied before it is tried again.
constexpr size_t copy_run_bytes = size_t{1} << 20;
constexpr size_t always_pinnable_bytes = size_t{256} << 10;
// One on the wire, and the next being pinned.
constexpr uint32_t overlapped_transfers = 2;

size_t total_bytes(std::span<const iovec> pieces) noexcept {
  size_t bytes = 0;
  for (const iovec& piece : pieces) bytes += piece.iov_len;
  return bytes;
}

bool fits(const Pin* hint, const void* address, size_t length, Access access) noexcept {
  return hint != nullptr && *hint && hint->covered_from(address, access) >= length;
}

ibv_sge piece_at(const void* address, size_t length, uint32_t lkey) noexcept {
  return {reinterpret_cast<uintptr_t>(address), static_cast<uint32_t>(length), lkey};
}

}  // namespace

bool VerbsChannel::expose(const void* address, size_t length, bool speculative, const Pin* hint,
                          Exposure& exposure) noexcept {
  if (sends_ == nullptr || messages_->connection().reads.served == 0) return false;
  RegistrationCache& cache = resources_.cache;
  Pin pin;
  if (fits(hint, address, length, Access::remote_read)) {
    pin = *hint;
  } else if (speculative ? !cache.acquire_if_cheap(address, length, Access::remote_read, pin)
                         : cache.acquire_prefix(address, length, Access::remote_read, pin) != 0) {
    return false;
  }
  exposure.length = std::min(length, pin.covered_from(address, Access::remote_read));
  exposure.key = pin.keys().rkey;
  try {
    exposure.handle = resources_.exposures.add(std::move(pin));
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

void VerbsChannel::withdraw(const Exposure& exposure) noexcept {
  resources_.exposures.remove(exposure.handle);
}

// A lane whose transfers hold pins asks only for cheap ones, and otherwise waits for its own to finish. That
// wait depends on no application, and keeps one long transfer from draining the budget.
int VerbsChannel::pin_piece(const Lane& lane, const iovec& piece, Access access, bool whole, const Pin* hint,
                            Pin& pin) noexcept {
  RegistrationCache& cache = resources_.cache;
  if (fits(hint, piece.iov_base, piece.iov_len, access)) {
    pin = *hint;
    return 0;
  }
  // Pinning a large share of the limit at once would only evict everything else, and then perhaps fail.
  if (whole && piece.iov_len > always_pinnable_bytes && piece.iov_len > cache.queue_allowance())
    return -FI_EMSGSIZE;
  if (lane.sends.transfers_in_flight() >= overlapped_transfers) {
    if (awaiting_pins_ == &lane || !cache.acquire_if_cheap(piece.iov_base, piece.iov_len, access, pin)) {
      awaiting_pins_ = &lane;
      return -FI_EAGAIN;
    }
    if (!whole || fits(&pin, piece.iov_base, piece.iov_len, access)) return 0;
    pin.reset();
  }
  return whole ? cache.acquire(piece.iov_base, piece.iov_len, access, pin)
               : cache.acquire_prefix(piece.iov_base, piece.iov_len, access, pin);
}

ssize_t VerbsChannel::pin_pieces(Lane& lane, Work& work, std::span<const iovec> local, Access access,
                                 bool whole, const Pin* hint, Pieces& pieces) noexcept {
  const DeviceLimits& device = resources_.device.capacity();
  const uint32_t max_count =
      std::min(max_pieces, access == Access::local_write ? device.read_pieces : device.write_pieces);
  size_t bytes = 0;
  for (const iovec& piece : local) {
    if (piece.iov_len == 0) continue;
    if (pieces.size() == max_count || bytes == device.transfer_bytes) break;
    Pin pin;
    if (const int status = pin_piece(lane, piece, access, whole, hint, pin)) {
      if (bytes == 0 || whole) return status;
      break;
    }
    const size_t length =
        std::min({piece.iov_len, pin.covered_from(piece.iov_base, access), device.transfer_bytes - bytes});
    pieces.push_back(piece_at(piece.iov_base, length, pin.keys().lkey));
    work.pins.push_back(std::move(pin));
    bytes += length;
    if (length < piece.iov_len) break;
  }
  return whole && bytes < total_bytes(local) ? -FI_EMSGSIZE : static_cast<ssize_t>(bytes);
}

// `access` is what the adapter does to the local pieces, and so tells a read from a write.
ssize_t VerbsChannel::start_pinned(Lane& lane, std::span<const iovec> local, Access access,
                                   RemoteBuffer remote, bool whole, const Pin* hint,
                                   uint64_t token) noexcept {
  Work* work = lane.sends.begin_work(false);
  if (work == nullptr) return -FI_EAGAIN;
  Pieces pieces;
  const ssize_t bytes = pin_pieces(lane, *work, local, access, whole, hint, pieces);
  if (bytes < 0) {
    lane.sends.discard(*work);
    return bytes;
  }
  work->token = token;
  lane.sends.post_transfer(*work, access == Access::local_write, {pieces.data(), pieces.size()}, remote);
  return bytes;
}

ssize_t VerbsChannel::read(void* into, size_t length, RemoteBuffer from, const Pin* hint,
                           uint64_t token) noexcept {
  if (sends_ == nullptr) return -FI_EAGAIN;
  if (messages_->connection().reads.issued == 0) return -FI_EOPNOTSUPP;
  const iovec local{into, length};
  return start_pinned(*messages_, {&local, 1}, Access::local_write, from, false, hint, token);
}

int VerbsChannel::prepare_rma() noexcept {
  if (sends_ == nullptr || dial_ != nullptr) return -FI_EAGAIN;
  if (rma_) return 0;
  if (!limits.direct_rma) return -FI_EOPNOTSUPP;
  if (rma_error_ != 0) {
    // The first caller gets the error however late it comes, or its operation would dial for ever.
    if (rma_retry_ns_ == 0) rma_retry_ns_ = now_ns() + second_ns;
    if (now_ns() < rma_retry_ns_) return -rma_error_;
    rma_error_ = 0;
  }
  try {
    dial_ = &resources_.connector.dial_rma(messages_->connection());
  } catch (const std::bad_alloc&) {
    return -FI_ENOMEM;
  }
  dial_->dialler = this;
  resources_.wake_sleeper();
  return -FI_EAGAIN;
}

ssize_t VerbsChannel::start_copied(std::span<const iovec> local, size_t bytes, Access access,
                                   RemoteBuffer remote, uint64_t token) noexcept {
  SendQueue& sends = rma_->sends;
  const bool is_read = access == Access::local_write;
  const bool is_inline = !is_read && bytes <= sends.inline_bytes();
  Work* work = sends.begin_work(!is_inline);
  if (work == nullptr) return -FI_EAGAIN;
  work->token = token;
  if (is_inline) {
    std::array<std::byte, Device::max_inline_bytes> data;  // NOLINT(*-member-init): filled next
    gather(local, 0, data.data(), bytes);
    sends.post_inline_write(*work, {data.data(), bytes}, remote);
  } else {
    const Buffer buffer = buffer_of(*work);
    if (is_read) {
      for_each_piece(local, 0, bytes, [work](std::byte* part, size_t /*done*/, size_t size) {
        work->scatter.push_back({part, size});
      });
    } else {
      gather(local, 0, buffer.data, bytes);
    }
    const ibv_sge piece = piece_at(buffer.data, bytes, buffer.lkey);
    sends.post_transfer(*work, is_read, {&piece, 1}, remote);
  }
  copy_run_bytes_ -= std::min(copy_run_bytes_, bytes);
  return static_cast<ssize_t>(bytes);
}

ssize_t VerbsChannel::start_rma(std::span<const iovec> local, Access access, RemoteBuffer remote, bool whole,
                                const Pin* hint, uint64_t token) noexcept {
  if (const int status = prepare_rma()) return status;
  if (local.size() > max_pieces) {
    if (whole) return -FI_EMSGSIZE;
    local = local.first(max_pieces);
  }
  const size_t bytes = total_bytes(local);
  const size_t buffer_bytes = resources_.sizing.packet_bytes - packet_header_bytes;
  const bool registered = bytes != 0 && fits(hint, local[0].iov_base, bytes, access);
  // Copying one buffer costs less than the cache's safety check.
  const bool copy = bytes <= (registered ? always_copied_bytes : buffer_bytes) ||
                    (copy_run_bytes_ != 0 && !registered && !whole);
  if (!copy || bytes == 0) {
    const ssize_t result = start_pinned(*rma_, local, access, remote, whole, hint, token);
    if (result != -FI_ENOMEM && result != -FI_EMSGSIZE) return result;
    if (whole && bytes > buffer_bytes) return -FI_EMSGSIZE;
    copy_run_bytes_ = std::min(copy_run_bytes, bytes);
  }
  return start_copied(local, std::min(bytes, buffer_bytes), access, remote, token);
}

ssize_t VerbsChannel::rma_write(std::span<const iovec> from, RemoteBuffer to, bool whole, const Pin* hint,
                                uint64_t token) noexcept {
  return start_rma(from, Access::local_read, to, whole, hint, token);
}

ssize_t VerbsChannel::rma_read(std::span<const iovec> into, RemoteBuffer from, const Pin* hint,
                               uint64_t token) noexcept {
  return start_rma(into, Access::local_write, from, false, hint, token);
}

}  // namespace pinion::verbs
