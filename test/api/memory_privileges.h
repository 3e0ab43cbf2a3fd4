#pragma once

#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "api/harness/process.h"

namespace pinion::test {

// The kernel then treats this thread and its future children as an ordinary user's, for memlock and
// userfaultfd alike. The user id stays, so that the build tree remains readable.
inline void drop_privileges() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  must(syscall(SYS_capset, &header, none.data()));
}

}  // namespace pinion::test
