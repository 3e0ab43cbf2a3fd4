// Memory regions: checking and pinning a range, its keys, and its counter.
#pragma once

#include "prov/objects/cntr.h"
#include "prov/objects/domain.h"

namespace pinion {

// A memory region. Its descriptor is its key in the region table, so a stale one finds nothing.
class Mr final : public FidObject<Mr, fid_mr, FI_CLASS_MR> {
 public:
  Mr(Domain& domain, const iovec& range, const MemoryOrigin& origin, uint64_t access, uint64_t requested_key,
     uint64_t flags, void* context);

  int bind(struct fid* other, uint64_t flags) override;
  int control(int command, void* argument) override;

 private:
  int give_raw_key(const struct fi_mr_raw_attr* request) const noexcept;
  void release() override;

  Use<Domain> domain_;
  Region* region_ = nullptr;
  Use<Cntr> counter_;
};

extern fi_ops_mr registration_ops;

inline bool is_remote(Access access) noexcept {
  return allows(access, Access::remote_read) || allows(access, Access::remote_write);
}

// fi_mr_map_raw. A raw key is the ordinary one in little-endian bytes, so there is nothing to unmap.
int map_raw_key(const struct fi_mr_map_raw* request) noexcept;

}  // namespace pinion
