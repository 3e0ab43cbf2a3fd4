#include "prov/objects/poll_set.h"

#include <algorithm>

namespace pinion {

PollSet::PollSet(Domain& domain, const fi_poll_attr& attributes, void* context)
    : FidObject(context), domain_(domain) {
  static fi_ops_poll table{.size = sizeof(fi_ops_poll),
                           .poll = Shim<&PollSet::poll>::call,
                           .poll_add = Shim<&PollSet::add>::call,
                           .poll_del = Shim<&PollSet::remove>::call};
  require(attributes.flags == 0, FI_EBADFLAGS, "unknown poll set flags");
  ops = &table;
}

int PollSet::poll(void** contexts, int count) {
  if (count < 0 || (contexts == nullptr && count != 0)) return -FI_EINVAL;
  const std::lock_guard guard(mutex_);
  int found = 0;
  for (size_t left = members_.size(); left != 0 && found < count; --left) {
    const Member& member = members_[next_++ % members_.size()];
    if (member.waitable->poll_news()) contexts[found++] = member.handle->context;
  }
  return found;
}

int PollSet::add(struct fid* handle, uint64_t /*flags*/) {
  Waitable* waitable = waitable_from(handle);
  require(waitable != nullptr && &waitable->domain() == domain_.get(), FI_EINVAL,
          "a poll set holds completion queues and counters of its own domain");
  const std::lock_guard guard(mutex_);
  if (std::ranges::find(members_, handle, &Member::handle) != members_.end()) return -FI_EALREADY;
  members_.push_back({handle, waitable, Use(dynamic_cast<Object&>(*waitable))});
  return 0;
}

int PollSet::remove(struct fid* handle, uint64_t /*flags*/) {
  const std::lock_guard guard(mutex_);
  const auto is_it = [handle](const Member& member) { return member.handle == handle; };
  return std::erase_if(members_, is_it) != 0 ? 0 : -FI_EINVAL;
}

}  // namespace pinion
