// Making and arming the completion queue, and reading ahead.
#include "link/verbs/queue/cq_poller.h"

#include "base/error.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion::verbs {

CqPoller::CqPoller(Device& device, uint32_t entries, DeviceObserver& observer)
    : observer_(observer),
      channel_(device.create_comp_channel()),
      cq_(channel_ ? device.create_cq(entries, channel_.get(), &observer) : nullptr) {
  if (!cq_) {
    const int error = last_errno();
    throw Error(error,
                fmt::format("cannot make a completion queue on {}: {}", device.name(), error_text(error)));
  }
  read_ahead_.reserve(max_batch);
}

bool CqPoller::read_ahead() noexcept {
  const size_t before = read_ahead_.size();
  if (!try_allocating([&] { read_ahead_.resize(before + max_batch); })) return false;
  read_ahead_.resize(before + read(&read_ahead_[before], max_batch));
  has_read_ahead_ = !read_ahead_.empty();
  return read_ahead_.size() != before;
}

// A short batch is filled up from the adapter, so that was_emptied() holds for it too.
int CqPoller::take_read_ahead() noexcept {
  const int count = std::min(static_cast<int>(read_ahead_.size()), max_batch);
  std::copy_n(read_ahead_.begin(), count, batch_.begin());
  read_ahead_.erase(read_ahead_.begin(), read_ahead_.begin() + count);
  has_read_ahead_ = !read_ahead_.empty();
  return count == max_batch ? count : count + read(&batch_[count], max_batch - count);
}

void CqPoller::arm(bool solicited_only) noexcept {
  if (ibv_req_notify_cq(cq_.get(), solicited_only ? 1 : 0) != 0) {
    observer_.on_fatal("its completion queue cannot be armed");
  }
}

bool CqPoller::take_events() noexcept {
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  bool any = false;
  for (; ibv_get_cq_event(channel_.get(), &cq, &context) == 0; any = true) ibv_ack_cq_events(cq, 1);
  return any;
}

}  // namespace pinion::verbs
