// The fabric, of which there is one: the parent of domains, event queues and passive endpoints.
#pragma once

#include "base/containers/open_objects.h"
#include "prov/objects/object.h"

namespace pinion {

class Fabric final : public FidObject<Fabric, fid_fabric, FI_CLASS_FABRIC> {
 public:
  explicit Fabric(void* context);

 private:
  void release() override;

  OpenObjects<Fabric>::Entry entry_{*this};
};

}  // namespace pinion
