#include "unit/memory/books.h"

#include <sys/resource.h>

#include "api/memory_privileges.h"

namespace {

std::optional<rlim_t> pretended_memlock;

}  // namespace

// The linker's --wrap sends the cache's calls here. An ordinary user cannot raise the real limit.
extern "C" int __real_getrlimit(int resource, rlimit* limit);
extern "C" int __wrap_getrlimit(int resource, rlimit* limit) {
  if (resource != RLIMIT_MEMLOCK || !pretended_memlock) return __real_getrlimit(resource, limit);
  *limit = {*pretended_memlock, RLIM_INFINITY};
  return 0;
}

namespace pinion::test {

Outcome with_memlock(size_t limit_bytes, const std::function<void()>& body,
                     std::vector<std::string> must_warn) {
  return in_child(
      [&] {
        pretended_memlock = limit_bytes;
        if (limit_bytes != SIZE_MAX) drop_privileges();
        body();
      },
      std::move(must_warn));
}

}  // namespace pinion::test
