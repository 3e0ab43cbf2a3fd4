// fi_getinfo: what is offered, and whether it meets the caller's hints.
#pragma once

#include <rdma/fabric.h>

#include <memory>

namespace pinion {

struct FreeInfo {
  void operator()(fi_info* info) const noexcept { fi_freeinfo(info); }
};
using InfoPtr = std::unique_ptr<fi_info, FreeInfo>;

// Null gives an empty one. Throws bad_alloc.
InfoPtr copy_info(const fi_info* info);
// Throws Refusal with the reason when nothing matches.
InfoPtr get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
                 const fi_info* hints);

}  // namespace pinion
