// Makes the adapter look different to the provider, by standing in front of libibverbs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pinion::test {

enum class Adapter : uint8_t {
  as_it_is,
  dmabuf,
  peer_memory,
  misrouting,  // it registers either way, and reaches other memory
};

// Soft-RoCE cannot pin device memory. With the fake driver, this gives it the pages behind such a range.
// A rank whose buffers are on the fake device starts with `dmabuf`.
void pretend_adapter(Adapter adapter);
size_t device_registrations();  // that exist now

// From now on, this process's registrations beyond these totals fail with ENOMEM.
void limit_adapter(size_t keys, size_t bytes);
size_t refused_registrations();

}  // namespace pinion::test
