#pragma once

#include "prov/objects/cntr.h"
#include "prov/objects/domain.h"

namespace pinion {

// A memory region. Its descriptor is its key in the region table, so a stale one finds nothing.
class Mr final : public FidObject<Mr, fid_mr, FI_CLASS_MR> {
 public:
  Mr(Domain& domain, const iovec& range, uint64_t access, uint64_t requested_key, uint64_t flags,
     void* context);

  int bind(struct fid* other, uint64_t flags) override;
  int control(int command, void* argument) override;

 private:
  void release() override;

  Use<Domain> domain_;
  Region* region_ = nullptr;
  Use<Cntr> counter_;
};

extern fi_ops_mr registration_ops;

}  // namespace pinion
