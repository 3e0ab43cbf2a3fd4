// PINION_TEST_BUFFERS=device puts every Bytes, Array and Value of a rank in memory from cuMemAlloc, and asks
// for FI_HMEM. `staged` also turns off IPC and direct access. The driver is that of test/gpu/driver.h.
// A job fails if the provider met none of those buffers.
#pragma once

#include <cstddef>

namespace pinion::test {

// Each rank calls this first. Outside a rank, buffers are always the host's.
void choose_buffers();
bool buffers_on_device();

void* allocate_buffer(size_t bytes);
void free_buffer(void* address);

// These take memory of either kind, and the bytes have landed when they return.
bool is_on_device(const void* address);
void copy_bytes(void* into, const void* from, size_t bytes);

}  // namespace pinion::test
