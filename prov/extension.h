// The calls of rdma/fi_ext_pinion.h.
#pragma once

#include <rdma/fi_ext_pinion.h>

namespace pinion {

fi_pinion_ops* extension_ops() noexcept;

}  // namespace pinion
