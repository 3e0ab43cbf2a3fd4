// Soft-RoCE cannot pin device memory. With the fake driver, this gives it the pages behind such a range.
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

void pretend_adapter(Adapter adapter);
size_t device_registrations();  // that exist now

}  // namespace pinion::test
