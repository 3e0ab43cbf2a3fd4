#pragma once

#include "prov/objects/object.h"

namespace pinion {

class Fabric final : public FidObject<Fabric, fid_fabric, FI_CLASS_FABRIC> {
 public:
  explicit Fabric(void* context);
  ~Fabric() override;
};

}  // namespace pinion
