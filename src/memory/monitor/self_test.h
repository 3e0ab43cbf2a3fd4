// Tries a monitor on scratch pages, since neither a kernel's version nor a library's says what it will
// report.
#pragma once

#include "memory/monitor/monitor.h"

namespace pinion {

// Replaces pages in several ways, and throws Error if `monitor` misses one.
void self_test(Monitor& monitor);

// Whether the kernel lacks guard pages or tells `monitor` of them itself, with no hook's help. Throws Error.
bool kernel_reports_guard_pages(Monitor& monitor);
// Throws Error unless hooks publish the guard pages that madvise() and syscall() install.
void test_guard_page_hooks();

}  // namespace pinion
