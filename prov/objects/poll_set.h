// Several completion queues and counters, driven and tested in one call.
#pragma once

#include <mutex>
#include <vector>

#include "prov/wait/waitable.h"

namespace pinion {

class PollSet final : public FidObject<PollSet, fid_poll, FI_CLASS_POLL> {
 public:
  PollSet(Domain& domain, const fi_poll_attr& attributes, void* context);

 private:
  struct Member {
    struct fid* handle;
    Waitable* waitable;
    Use<Object> use;
    Waitable::Reading seen;
  };

  int poll(void** contexts, int count);
  int add(struct fid* handle, uint64_t flags);
  int remove(struct fid* handle, uint64_t flags);

  Use<Domain> domain_;
  std::mutex mutex_;
  std::vector<Member> members_;
  size_t next_ = 0;  // members take turns when more are ready than the caller has room for
};

}  // namespace pinion
