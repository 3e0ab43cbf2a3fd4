// What becomes of a queue pair's requests when its path or its device fails.
#include <algorithm>

#include "test/sim/fake/objects.h"

namespace pinion::sim {
namespace {

constexpr size_t most_late_requests = 16;

}  // namespace

bool QueuePair::hangs() {
  if (!path_is_up() && world().random.chance(world().faults.hang)) {
    hung_ = true;
    ++world().totals.hung_queue_pairs;
  }
  return hung_;
}

// The copies in the fabric need nothing more of this queue pair, which may be destroyed meanwhile.
void QueuePair::leave_requests_in_fabric() {
  QueuePair* target = path_is_up() ? nullptr : counterpart();
  if (target == nullptr || !world().random.chance(world().faults.late_request)) return;
  std::vector<Send> copies;
  for (const Send& send : unsent) {
    if (send.is_read() || (send.request.send_flags & IBV_SEND_FENCE) != 0 ||
        copies.size() == most_late_requests || !check_pieces(send.pieces, 0, "send or write")) {
      break;
    }
    Send& copy = copies.emplace_back(send);
    if (!send.is_inline()) copy.inline_data = gather(send.pieces);
  }
  const uint64_t longest_ns = world().faults.lateness_ns;
  world().schedule(world().random.between(longest_ns / 2, longest_ns), *target,
                   [target, copies = std::move(copies)] { target->receive_late(copies); });
}

void QueuePair::receive_late(const std::vector<Send>& requests) {
  for (const Send& send : requests) {
    if (send.number <= received_through_) continue;
    if (failed() || send.number != received_through_ + 1) return;
    if (send.takes_receive() && receives().posted.empty()) return;
    if (send.is_write() && send.length != 0 && remote_region(send, IBV_ACCESS_REMOTE_WRITE) == nullptr) {
      return refuse(IBV_EVENT_QP_ACCESS_ERR);
    }
    received_through_ = send.number;
    ++world().totals.late_requests;
    accept(send, send.inline_data);
  }
}

void QueuePair::note_acknowledged(const Send& send) {
  acknowledged_through_ = send.number;
  const bool is_unplaced = !placements_.empty() && placements_.front().number <= send.number;
  if (nic->doom && is_unplaced && send.takes_receive()) nic->remove(*nic->doom);
}

void QueuePair::on_device_removal() {
  const Removal how = *nic->removed;
  while (!how.loses_acknowledged && !placements_.empty() &&
         (placements_.front().number <= acknowledged_through_ || world().random.chance(0.5))) {
    place_one();
  }
  auto next_buffer = own_receives.posted.begin();
  for (Placement& lost : std::exchange(placements_, {})) {
    if (lost.region != nullptr) --lost.region->unplaced_writes;
    if (lost.receive) own_receives.posted.insert(next_buffer, std::move(*lost.receive));
    if (lost.number > acknowledged_through_) continue;
    ++nic->lost_acknowledged;
    ++world().totals.lost_acknowledged;
  }
  enter_error();
}

}  // namespace pinion::sim
