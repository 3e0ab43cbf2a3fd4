// Makes the adapter look small to the provider, by standing in front of libibverbs.
#pragma once

#include <cstddef>

namespace pinion::test {

// From now on, this process's registrations beyond these totals fail with ENOMEM.
void limit_adapter(size_t keys, size_t bytes);
size_t refused_registrations();

}  // namespace pinion::test
