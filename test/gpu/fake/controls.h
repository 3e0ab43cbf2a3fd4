// What tests can ask of the fake driver beyond the driver's own calls. The library exports one of these,
// under the name fake_cuda.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace pinion::fake_cuda {

struct Controls {
  std::atomic<size_t> capacity_bytes{size_t{64} << 20};  // of each of its two GPUs
  std::atomic<uint64_t> calls{0};
  std::atomic<uint64_t> contexts_created{0};
  std::atomic<uint64_t> dead_context_uses{0};  // undefined, unless the context is a primary one
  std::atomic<uint64_t> copies_under_way{0};
  std::atomic<bool> copies_fail{false};   // when they should finish
  std::atomic<bool> copies_stall{false};  // until somebody waits for them
  std::atomic<bool> repeats_ids{false};   // an allocation's id is its address: the control of staleness tests
  // Another control: SYNC_MEMOPS has no effect, and a query finds the default stream idle.
  std::atomic<bool> hides_copies{false};
  std::atomic<bool> refuses_ipc{false};

  // What an adapter would pin: a shared mapping of the memory that is behind the range now. It keeps that
  // memory from the GPU until it is unmapped. Null unless the range is all device memory.
  void* (*map_pages)(uint64_t address, size_t bytes);
  // The address of the first byte of a dma-buf that the fake has exported, or 0.
  uint64_t (*dmabuf_address)(int fd);
};

}  // namespace pinion::fake_cuda
