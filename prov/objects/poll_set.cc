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
  const size_t first = next_;
  for (size_t turn = first; turn < first + members_.size(); ++turn) {
    Member& member = members_[turn % members_.size()];
    // Every member is driven, and one that does not fit is reported by the next call.
    Waitable::Reading seen = member.seen;
    if (!member.waitable->poll(seen) || found == count) continue;
    member.seen = seen;
    contexts[found++] = member.handle->context;
    next_ = turn + 1;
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
