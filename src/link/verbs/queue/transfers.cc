// The choice between pinning and copying, and the work requests of each.
#include "link/verbs/queue/transfers.h"

#include <algorithm>

#include "base/containers/pieces.h"
#include "base/error.h"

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

ibv_sge piece_at(const void* address, size_t length, uint32_t lkey) noexcept {
  return {reinterpret_cast<uintptr_t>(address), static_cast<uint32_t>(length), lkey};
}

}  // namespace

// A queue whose transfers hold pins asks only for cheap ones, and otherwise waits for its own to finish. That
// wait depends on no application, and keeps one long transfer from draining the budget.
int Transfers::pin_piece(const Transfer& transfer, const iovec& piece, Pin& pin) noexcept {
  const auto [address, length] = piece;
  const Access access = transfer.access;
  if (takes_hints_ && covers(transfer.hint, address, length, access)) {
    pin = *transfer.hint;
    return 0;
  }
  // The operation's last piece may have pinned this one too.
  if (const Work* last = sends_.newest_work(); last != nullptr && last->token == transfer.token &&
                                               !transfer.whole && !last->pins.empty() &&
                                               last->pins.back().covered_from(address, access) != 0) {
    pin = last->pins.back();
    return 0;
  }
  // Pinning a large share of the limit at once would only evict everything else, and then perhaps fail.
  if (transfer.whole && length > always_pinnable_bytes && length > cache_.queue_allowance())
    return -FI_EMSGSIZE;
  if (sends_.transfers_in_flight() >= overlapped_transfers) {
    awaits_pins_ = awaits_pins_ || !cache_.acquire_if_cheap(address, length, access, pin);
    if (awaits_pins_) return -FI_EAGAIN;
    if (!transfer.whole || covers(&pin, address, length, access)) return 0;
    pin.reset();
  }
  return transfer.whole ? cache_.acquire(address, length, access, pin)
                        : cache_.acquire_prefix(address, length, access, pin);
}

ssize_t Transfers::pin_pieces(const Transfer& transfer, Work& work, Pieces& pieces) noexcept {
  const uint32_t max_count = std::min(
      max_pieces, transfer.access == Access::local_write ? device_.read_pieces : device_.write_pieces);
  const size_t most_bytes = std::min<size_t>(transfer.most_bytes, device_.transfer_bytes);
  size_t bytes = 0;
  for (const iovec& piece : transfer.local) {
    if (piece.iov_len == 0) continue;
    if (pieces.size() == max_count || bytes == most_bytes) break;
    Pin pin;
    if (const int status = pin_piece(transfer, piece, pin)) {
      if (bytes == 0 || transfer.whole) return status;
      break;
    }
    const size_t length =
        std::min({piece.iov_len, pin.covered_from(piece.iov_base, transfer.access), most_bytes - bytes});
    pieces.push_back(piece_at(piece.iov_base, length, pin.keys().lkey));
    work.pins.push_back(std::move(pin));
    bytes += length;
    if (length < piece.iov_len) break;
  }
  return transfer.whole && bytes < total_bytes(transfer.local) ? -FI_EMSGSIZE : static_cast<ssize_t>(bytes);
}

ssize_t Transfers::start_pinned(const Transfer& transfer) noexcept {
  Work* work = sends_.begin_work(false);
  if (work == nullptr) return -FI_EAGAIN;
  Pieces pieces;
  const ssize_t bytes = pin_pieces(transfer, *work, pieces);
  if (bytes < 0) {
    sends_.discard(*work);
    return bytes;
  }
  work->token = transfer.token;
  sends_.post_transfer(*work, transfer.access == Access::local_write, {pieces.data(), pieces.size()},
                       transfer.remote);
  return bytes;
}

ssize_t Transfers::start_copied(const Transfer& transfer, size_t bytes) noexcept {
  const bool is_read = transfer.access == Access::local_write;
  const bool is_inline = !is_read && bytes <= sends_.inline_bytes();
  Work* work = sends_.begin_work(!is_inline);
  if (work == nullptr) return -FI_EAGAIN;
  work->token = transfer.token;
  if (is_inline) {
    std::array<std::byte, SendQueue::max_inline_bytes> data;  // NOLINT(*-member-init): filled next
    gather(transfer.local, 0, data.data(), bytes);
    sends_.post_inline_write(*work, {data.data(), bytes}, transfer.remote);
  } else {
    const Buffer buffer = buffers_[work->buffer];
    if (is_read) {
      for_each_piece(transfer.local, 0, bytes, [work](std::byte* part, size_t /*done*/, size_t size) {
        work->scatter.push_back({part, size});
      });
    } else {
      gather(transfer.local, 0, buffer.data, bytes);
    }
    const ibv_sge piece = piece_at(buffer.data, bytes, buffer.lkey);
    sends_.post_transfer(*work, is_read, {&piece, 1}, transfer.remote);
  }
  copy_run_bytes_ -= std::min(copy_run_bytes_, static_cast<uint32_t>(bytes));
  return static_cast<ssize_t>(bytes);
}

ssize_t Transfers::start(Transfer transfer) noexcept {
  if (transfer.local.size() > max_pieces) {
    if (transfer.whole) return -FI_EMSGSIZE;
    transfer.local = transfer.local.first(max_pieces);
  }
  if (is_device_memory(transfer.hint)) return takes_hints_ ? start_pinned(transfer) : -FI_ENETDOWN;
  const size_t bytes = total_bytes(transfer.local);
  const size_t buffer_bytes = buffers_.buffer_bytes() - packet_header_bytes;
  const bool registered =
      bytes != 0 && takes_hints_ && covers(transfer.hint, transfer.local[0].iov_base, bytes, transfer.access);
  // Copying one buffer costs less than the cache's safety check.
  const bool copy = bytes <= (registered ? always_copied_bytes : buffer_bytes) ||
                    (copy_run_bytes_ != 0 && !registered && !transfer.whole);
  if (!copy || bytes == 0) {
    const ssize_t result = start_pinned(transfer);
    if (result != -FI_ENOMEM && result != -FI_EMSGSIZE) return result;
    if (transfer.whole && bytes > buffer_bytes) return -FI_EMSGSIZE;
    copy_run_bytes_ = static_cast<uint32_t>(std::min(copy_run_bytes, bytes));
  }
  return start_copied(transfer, std::min(bytes, buffer_bytes));
}

void Transfers::finish(Work& work, bool deliver) noexcept {
  if (deliver && !work.scatter.empty())
    scatter({work.scatter.data(), work.scatter.size()}, 0, buffers_[work.buffer].data, work.bytes);
  if (work.is_transfer) awaits_pins_ = false;
  sends_.discard(work);
}

}  // namespace pinion::verbs
