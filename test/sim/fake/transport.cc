// What two adapters do with a reliable connection. Each liberty that the specification gives them is taken:
// buffers are read late, acknowledgements leave before data is placed, and later requests overtake reads.
#include <algorithm>
#include <array>
#include <cstring>

#include "test/sim/fake/objects.h"

namespace pinion::sim {
namespace {

constexpr unsigned endless_rnr_retry = 7;
constexpr uint64_t largest_burst = 16;
constexpr std::byte stale_byte{0x5e};  // what pages hold after they were unmapped

std::byte* memory_at(uint64_t address) { return reinterpret_cast<std::byte*>(address); }

uint64_t total_length(const Pieces& pieces) {
  uint64_t length = 0;
  for (const ibv_sge& piece : pieces) length += piece.length;
  return length;
}

void scatter(std::span<const std::byte> data, const Pieces& pieces) {
  for (const ibv_sge& piece : pieces) {
    const size_t bytes = std::min<size_t>(piece.length, data.size());
    std::copy_n(data.begin(), bytes, memory_at(piece.addr));
    data = data.subspan(bytes);
  }
}

bool covers(const MemoryRegion& region, uint64_t address, uint64_t length, unsigned access) {
  const auto start = reinterpret_cast<uintptr_t>(region.addr);
  return (region.access & access) == access && address >= start && length <= region.length &&
         address - start <= region.length - length;
}

// Code 0 is the longest. The others begin at 10 us and double with every second code.
uint64_t rnr_timer_ns(uint8_t code) {
  if (code == 0) return 655'360 * microsecond_ns;
  if (code == 1) return 10 * microsecond_ns;
  return (uint64_t{code % 2 == 0 ? 10U : 15U} << (code / 2)) * microsecond_ns;
}

}  // namespace

Bytes gather(const Pieces& pieces) {
  Bytes data;
  data.reserve(total_length(pieces));
  for (const ibv_sge& piece : pieces) {
    data.insert(data.end(), memory_at(piece.addr), memory_at(piece.addr) + piece.length);
  }
  return data;
}

bool QueuePair::check_pieces(const Pieces& pieces, unsigned access, const char* use) {
  const auto& regions = nic->regions;
  return std::ranges::all_of(pieces, [&](const ibv_sge& piece) {
    const auto found = regions.find(piece.lkey);
    const char* fault = nullptr;
    if (found == regions.end() || found->second->pd != pd) {
      fault = " is not registered, or was deregistered while in use";
    } else if (!covers(*found->second, piece.addr, piece.length, access)) {
      fault = " is outside the range or rights of its key";
    } else if (found->second->is_stale(piece.addr, piece.length)) {
      fault = " was unmapped while in use, or has a stale registration";
    }
    if (fault != nullptr) world().violation(std::string("the buffer of a ") + use + fault);
    return fault == nullptr;
  });
}

MemoryRegion* QueuePair::remote_region(const Send& send, unsigned access) {
  MemoryRegion* region = region_by_rkey(*nic, send.request.wr.rdma.rkey);
  if (region == nullptr || region->pd != pd || (attributes.qp_access_flags & access) == 0 ||
      !covers(*region, region->locate(send.request.wr.rdma.remote_addr), send.length, access)) {
    return nullptr;
  }
  return region;
}

bool QueuePair::path_is_up() {
  return far_ != nullptr && nic->reaches(*far_) && attributes.ah_attr.grh.sgid_index == routable_gid_index;
}

QueuePair* QueuePair::responder() { return path_is_up() ? counterpart() : nullptr; }

// Packets that reach nobody who expects them are dropped in silence.
QueuePair* QueuePair::counterpart() {
  if (far_ == nullptr) return nullptr;
  const auto found = far_->queue_pairs.find(attributes.dest_qp_num);
  if (found == far_->queue_pairs.end()) return nullptr;
  const ibv_qp_attr& theirs = found->second->attributes;
  const bool expects_us = (theirs.qp_state == IBV_QPS_RTR || theirs.qp_state == IBV_QPS_RTS) &&
                          theirs.dest_qp_num == qp_num && theirs.rq_psn == attributes.sq_psn &&
                          theirs.path_mtu == attributes.path_mtu && found->second->far_ == nic;
  return expects_us ? found->second : nullptr;
}

uint64_t QueuePair::ack_timeout_ns() {
  if (attributes.timeout == 0) return 1'000'000 * second_ns;
  const uint64_t least = uint64_t{4096} << std::max(attributes.timeout, nic->profile.min_ack_timeout);
  return world().random.between(least, 2 * least);
}

void QueuePair::start_transmitting(uint64_t delay_ns) {
  if (transmitting_ || halted_ || hung_ || unsent.empty()) return;
  transmitting_ = true;
  world().schedule(delay_ns, *this, [this] {
    transmitting_ = false;
    if (!failed()) transmit();
  });
}

void QueuePair::transmit() {
  for (uint64_t burst = world().random.between(1, largest_burst); burst != 0; --burst) {
    if (unsent.empty() || halted_ || hung_ || failed()) return;
    Send& send = unsent.front();
    if (send.is_read() && attributes.max_rd_atomic == 0) {
      world().violation("a read on a queue pair whose read depth is 0");
    }
    const bool fenced = (send.request.send_flags & IBV_SEND_FENCE) != 0 && reads_in_flight_ != 0;
    if (fenced || (send.is_read() && reads_in_flight_ >= attributes.max_rd_atomic)) return;

    const bool is_lost =
        world().random.chance(world().faults.packet_loss) || send.length > nic->longest_request;
    QueuePair* target = is_lost ? nullptr : responder();
    if (timeouts_ > attributes.retry_cnt) {
      send.status = IBV_WC_RETRY_EXC_ERR;
    } else if (target == nullptr) {
      if (timeouts_++ == 0) {
        leave_requests_in_fabric();
        if (hangs()) return;
      }
      return start_transmitting(ack_timeout_ns());
    } else if (send.number <= target->received_through_) {
      // A late copy got there first, so this one is only acknowledged.
    } else if (send.takes_receive() && target->receives().posted.empty()) {
      ++world().totals.receiver_not_ready;
      timeouts_ = 0;
      if (++not_ready_count_ <= attributes.rnr_retry || attributes.rnr_retry == endless_rnr_retry) {
        // Slowing down keeps a long stall cheap to simulate.
        const uint64_t backoff = std::min<uint64_t>(not_ready_count_ / 8, 100) * 100 * microsecond_ns;
        return start_transmitting(std::max(rnr_timer_ns(target->attributes.min_rnr_timer), backoff));
      }
      send.status = IBV_WC_RNR_RETRY_EXC_ERR;
    } else {
      if (send.arrival_ns == 0) {
        send.arrival_ns =
            send.is_read() ? far_->send_to(*nic, send.length) : nic->send_to(*far_, send.length);
      }
      if (!send.is_read() && send.arrival_ns > world().now()) {
        return start_transmitting(send.arrival_ns - world().now());
      }
      target->received_through_ = send.number;
      send.status = execute(send, *target);
    }
    timeouts_ = not_ready_count_ = 0;
    halted_ = send.status != IBV_WC_SUCCESS;
    if (send.is_read()) ++reads_in_flight_;
    unacknowledged.splice(unacknowledged.end(), unsent, unsent.begin());
    acknowledge_soon(world().latency());
  }
  start_transmitting(world().latency());
}

ibv_wc_status QueuePair::execute(const Send& send, QueuePair& target) {
  if (target.awaiting_established) ++world().totals.data_before_established;
  if (target.attributes.qp_state == IBV_QPS_RTR && !std::exchange(target.first_packet_reported, true)) {
    static_cast<Context*>(target.context)->raise(IBV_EVENT_COMM_EST, &target);
  }
  if (!send.is_read()) {
    if (!check_pieces(send.pieces, 0, "send or write")) return IBV_WC_LOC_PROT_ERR;
    if (send.is_write() && send.length != 0 &&
        target.remote_region(send, IBV_ACCESS_REMOTE_WRITE) == nullptr) {
      return refused_by(target);
    }
    return target.accept(send, send.is_inline() ? send.inline_data : gather(send.pieces));
  }
  if (reads_in_flight_ >= target.attributes.max_dest_rd_atomic) {
    world().violation("more reads are in flight than their responder has room for");
    target.refuse(IBV_EVENT_QP_REQ_ERR);
    return IBV_WC_REM_INV_REQ_ERR;
  }
  if (send.length != 0 && target.remote_region(send, IBV_ACCESS_REMOTE_READ) == nullptr) {
    return refused_by(target);
  }
  return IBV_WC_SUCCESS;
}

// A responder answers in order, so the reads that came before the fault still get their data.
ibv_wc_status QueuePair::refused_by(QueuePair& target) {
  for (Send& earlier : unacknowledged) {
    if (earlier.is_read() && !earlier.answered) earlier.status = finish_read(earlier, target);
  }
  target.refuse(IBV_EVENT_QP_ACCESS_ERR);
  return IBV_WC_REM_ACCESS_ERR;
}

ibv_wc_status QueuePair::accept(const Send& send, Bytes data) {
  Placement placement{.data = std::move(data), .number = send.number};
  if (send.is_write() && send.length != 0) {
    placement.region = remote_region(send, IBV_ACCESS_REMOTE_WRITE);
    placement.address = placement.region->locate(send.request.wr.rdma.remote_addr);
    ++placement.region->unplaced_writes;
  }
  if (send.takes_receive()) {
    placement.receive = std::move(receives().posted.front());
    receives().posted.pop_front();
    if (!send.is_write() && send.length > total_length(placement.receive->pieces)) {
      world().violation("a send is longer than the receive buffer that it met");
      place_all();
      fail_receive(*placement.receive, IBV_WC_LOC_LEN_ERR);
      refuse(IBV_EVENT_QP_REQ_ERR);
      return IBV_WC_REM_INV_REQ_ERR;
    }
    placement.completion = {.wr_id = placement.receive->wr_id,
                            .opcode = send.is_write() ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
                            .byte_len = static_cast<uint32_t>(send.length)};
    if (send.has_immediate()) {
      placement.completion.imm_data = send.request.imm_data;
      placement.completion.wc_flags = IBV_WC_WITH_IMM;
    }
    placement.solicited = (send.request.send_flags & IBV_SEND_SOLICITED) != 0;
  }
  placements_.push_back(std::move(placement));
  place_soon();
  return IBV_WC_SUCCESS;
}

void QueuePair::refuse(ibv_event_type event) {
  if (failed()) return;
  static_cast<Context*>(context)->raise(event, this);
  enter_error();
}

void QueuePair::place_soon() {
  if (placing_ || placements_.empty()) return;
  placing_ = true;
  // A device that is to lose what it acknowledges holds it for longer than any acknowledgement takes.
  const uint64_t held_ns = nic->doom ? 2 * millisecond_ns : 0;
  world().schedule(held_ns + world().latency() + world().latency(), *this, [this] {
    placing_ = false;
    for (uint64_t n = world().random.between(1, 2 * largest_burst); n != 0 && !placements_.empty(); --n) {
      place_one();
    }
    place_soon();
  });
}

void QueuePair::place_all() {
  while (!placements_.empty()) place_one();
}

void QueuePair::place_one() {
  const Placement placement = std::move(placements_.front());
  placements_.pop_front();
  if (placement.region != nullptr) {
    if (!placement.region->is_stale(placement.address, placement.data.size())) {
      std::ranges::copy(placement.data, memory_at(placement.address));
    }
    --placement.region->unplaced_writes;
  }
  if (!placement.receive) return;
  if (placement.completion.opcode == IBV_WC_RECV) {
    if (!check_pieces(placement.receive->pieces, IBV_ACCESS_LOCAL_WRITE, "receive")) {
      return fail_receive(*placement.receive, IBV_WC_LOC_PROT_ERR);
    }
    scatter(placement.data, placement.receive->pieces);
  }
  as<CompletionQueue>(recv_cq).push({placement.completion, this, true, 0}, placement.solicited);
}

void QueuePair::acknowledge_soon(uint64_t delay_ns) {
  if (acknowledging_ || hung_ || unacknowledged.empty()) return;
  acknowledging_ = true;
  world().schedule(delay_ns, *this, [this] {
    acknowledging_ = false;
    if (!failed() && !hung_) acknowledge();
  });
}

void QueuePair::acknowledge() {
  for (uint64_t burst = world().random.between(1, 2 * largest_burst); burst != 0; --burst) {
    if (unacknowledged.empty()) break;
    Send& send = unacknowledged.front();
    if (send.status != IBV_WC_SUCCESS) return fail_oldest(send.status);
    if (ack_timeouts_ > attributes.retry_cnt) return fail_oldest(IBV_WC_RETRY_EXC_ERR);
    if (send.arrival_ns > world().now()) return acknowledge_soon(send.arrival_ns - world().now());
    // An acknowledgement on its way outlives its sender. A read, or a request sent again, needs an answer.
    const bool unanswered_read = send.is_read() && !send.answered;
    QueuePair* target = responder();
    const bool answers = (unanswered_read || ack_timeouts_ != 0) ? target != nullptr : path_is_up();
    if (!answers || world().random.chance(world().faults.packet_loss)) {
      if (ack_timeouts_++ == 0 && hangs()) return;
      return acknowledge_soon(ack_timeout_ns());
    }
    ack_timeouts_ = 0;
    if (unanswered_read) {
      send.status = finish_read(send, *target);
    } else if (!send.is_read() && !check_pieces(send.pieces, 0, "send or write")) {
      send.status = IBV_WC_LOC_PROT_ERR;  // it might have had to be sent again
    }
    if (send.status != IBV_WC_SUCCESS) return fail_oldest(send.status);
    if (send.is_read()) {
      --reads_in_flight_;
      start_transmitting(world().latency());
    }
    complete_send(send, IBV_WC_SUCCESS);
    const Send done = std::move(send);
    unacknowledged.pop_front();
    if (target != nullptr) target->note_acknowledged(done);
    if (failed()) return;
  }
  acknowledge_soon(world().latency());
  start_transmitting(world().latency());
}

ibv_wc_status QueuePair::finish_read(Send& send, QueuePair& target) {
  send.answered = true;
  // A read of nothing never reaches the responder's memory, so it pushes no earlier write there.
  if (send.length == 0) return IBV_WC_SUCCESS;
  const MemoryRegion* region = target.remote_region(send, IBV_ACCESS_REMOTE_READ);
  if (region == nullptr) {
    target.refuse(IBV_EVENT_QP_ACCESS_ERR);
    return IBV_WC_REM_ACCESS_ERR;
  }
  if (!check_pieces(send.pieces, IBV_ACCESS_LOCAL_WRITE, "read")) return IBV_WC_LOC_PROT_ERR;
  target.place_all();
  const uint64_t address = region->locate(send.request.wr.rdma.remote_addr);
  if (region->is_stale(address, send.length)) {
    scatter(Bytes(send.length, stale_byte), send.pieces);
  } else {
    scatter({memory_at(address), send.length}, send.pieces);
  }
  return IBV_WC_SUCCESS;
}

void QueuePair::complete_send(const Send& send, ibv_wc_status status) {
  if (status == IBV_WC_SUCCESS && !signal_all && (send.request.send_flags & IBV_SEND_SIGNALED) == 0) return;
  ibv_wc completion{.wr_id = send.request.wr_id, .status = status, .opcode = IBV_WC_SEND};
  if (send.is_write()) completion.opcode = IBV_WC_RDMA_WRITE;
  if (send.is_read()) {
    completion.opcode = IBV_WC_RDMA_READ;
    completion.byte_len = static_cast<uint32_t>(send.length);
  }
  as<CompletionQueue>(send_cq).push({completion, this, false, send.number});
}

void QueuePair::fail_receive(const Receive& receive, ibv_wc_status status) {
  as<CompletionQueue>(recv_cq).push({{.wr_id = receive.wr_id, .status = status}, this, true, 0});
}

void QueuePair::fail_oldest(ibv_wc_status status) {
  Queue<Send>& queue = unacknowledged.empty() ? unsent : unacknowledged;
  if (status == IBV_WC_RETRY_EXC_ERR) ++world().totals.retries_exceeded;
  complete_send(queue.front(), status);
  queue.pop_front();
  enter_error();
}

void QueuePair::enter_error() {
  if (failed()) return;
  place_all();
  // A message that was half received has taken a buffer, which comes back only by draining this queue pair.
  if (srq != nullptr && attributes.qp_state == IBV_QPS_RTS && !receives().posted.empty()) {
    const QueuePair* sender = responder();
    if (sender != nullptr && !sender->unsent.empty() && sender->unsent.front().takes_receive()) {
      own_receives.posted.push_back(std::move(receives().posted.front()));
      receives().posted.pop_front();
    }
  }
  attributes.qp_state = IBV_QPS_ERR;
  flush_soon();
}

void QueuePair::flush_soon() {
  if (nic->removed && !nic->removed->flushes) return;
  if (process->dead()) return flush();
  // The two queues drain independently of each other.
  if (!std::exchange(flushing_sends_, true)) {
    world().schedule(world().latency(), *this, [this] { flush_sends(); });
  }
  if (!std::exchange(flushing_receives_, true)) {
    world().schedule(world().latency(), *this, [this] { flush_receives(); });
  }
}

void QueuePair::flush() {
  if (nic->removed && !nic->removed->flushes) return;
  flush_sends();
  flush_receives();
}

// Unsignalled requests complete too.
void QueuePair::flush_sends() {
  flushing_sends_ = false;
  unacknowledged.splice(unacknowledged.end(), unsent);
  for (const Send& send : unacknowledged) complete_send(send, IBV_WC_WR_FLUSH_ERR);
  unacknowledged.clear();
}

void QueuePair::flush_receives() {
  flushing_receives_ = false;
  for (const Receive& receive : own_receives.posted) fail_receive(receive, IBV_WC_WR_FLUSH_ERR);
  own_receives.posted.clear();
  if (srq != nullptr && !std::exchange(last_receive_reported_, true)) {
    static_cast<Context*>(context)->raise(IBV_EVENT_QP_LAST_WQE_REACHED, this);
  }
}

}  // namespace pinion::sim
