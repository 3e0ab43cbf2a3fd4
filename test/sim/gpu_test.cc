// GPU buffers on the simulated adapter, which has dmabuf and places written bytes late.
#include "memory/gpu/gpu_process.h"
#include "test/gpu/driver.h"
#include "test/sim/cluster.h"
#include "test/sim/isolated.h"

namespace pinion::sim {
namespace {

using test::Allocation;
using test::Place;

std::vector<uint8_t> bytes_of(uint64_t id, size_t length) {
  const Payload payload = pattern(id, length);
  const auto* first = reinterpret_cast<const uint8_t*>(payload.data());
  return {first, first + length};
}

// As a call of the provider does.
struct GpuView {
  explicit GpuView(const Allocation& memory) : piece{memory.data(), memory.size} {
    GpuBuffer buffer;
    view = {{&piece, 1},
            GpuProcess::get()->gpu->find(memory.data(), buffer) == 0 ? MemoryKind::gpu : MemoryKind::host};
  }

  iovec piece;
  BufferView view;
};

class GpuPair {
 public:
  GpuPair(Cluster& cluster, bool has_dmabuf, size_t rails = 1)
      : near(add(cluster, rails)), far(add(cluster, rails)) {
    test::use_gpu();
    world().is_device_memory = [](const void* address) {
      return GpuProcess::get()->gpu->id_at(address) != 0;
    };
    world().map_dmabuf = [has_dmabuf](int fd, uint64_t offset, size_t length) -> void* {
      const Range wanted = Range::of(test::fake().dmabuf_address(fd) + offset, length);
      const Range pages = wanted.whole_pages();
      void* view = has_dmabuf ? test::fake().map_pages(pages.start, pages.size()) : nullptr;
      return view != nullptr ? static_cast<std::byte*>(view) + (wanted.start - pages.start) : nullptr;
    };
  }

  // The other rank's buffer is looked at the moment that this one has its entry.
  void await_success(Rank& rank) {
    for (const uint64_t end = world().now() + 100 * second_ns; rank.completions.empty();
         world().advance(poll_ns)) {
      if (world().now() > end) throw std::runtime_error("no entry came in time");
      for (Rank* one : {&near, &far}) one->progress();
    }
    ASSERT_NE(rank.completions.ready(), 0);
    rank.completions.pop();
  }

  void send(const Allocation& from, const Allocation& into, const std::function<void()>& meanwhile = {}) {
    from.put(bytes_of(++id_, from.size));
    const GpuView out(from);
    const GpuView in(into);
    const uint64_t flags = FI_MSG | FI_COMPLETION;
    const SendOperation sending{out.view, from.size, near.index_of(far.seat), flags};
    const ReceiveOperation receiving{in.view, into.size, FI_ADDR_UNSPEC, flags};
    EXPECT_EQ(far.call([&](Engine& engine) { return engine.receive(engine.inbox(), receiving); }), 0);
    EXPECT_EQ(near.call([&](Engine& engine) { return engine.send(engine.member(), sending); }), 0);
    if (meanwhile) meanwhile();
    await_success(far);
    EXPECT_TRUE(into.get() == bytes_of(id_, from.size)) << from.size << " bytes sent";
    await_success(near);
  }

  void access(const Allocation& local, const Allocation& remote, uint64_t key, uint64_t direction) {
    (direction == FI_WRITE ? local : remote).put(bytes_of(++id_, local.size));
    const GpuView own(local);
    const RmaOperation operation{own.view,
                                 local.size,
                                 near.index_of(far.seat),
                                 direction | FI_COMPLETION,
                                 reinterpret_cast<uintptr_t>(remote.data()),
                                 key};
    EXPECT_EQ(near.call([&](Engine& engine) { return engine.rma(engine.member(), operation); }), 0);
    await_success(near);
    EXPECT_TRUE((direction == FI_WRITE ? remote : local).get() == bytes_of(id_, local.size))
        << local.size << " bytes " << (direction == FI_WRITE ? "written" : "read");
  }

  Rank& near;
  Rank& far;
  uint64_t poll_ns = 5 * microsecond_ns;

 private:
  // A cache would be swept by a real thread.
  static Rank& add(Cluster& cluster, size_t rails) {
    cluster.settings.gpu_cache_max_bytes = 0;
    return *cluster.add(mlx5_like, rails).rank;
  }

  uint64_t id_ = 0;
};

void move_every_mix(Cluster& cluster, bool has_dmabuf) {
  GpuPair pair(cluster, has_dmabuf);
  // Their addresses are reused, which the host's cache would have to be told.
  const std::array sizes{size_t{8}, size_t{5000}, size_t{20'000}, size_t{600'005}};
  std::deque<Allocation> kept;
  for (const size_t size : sizes) {
    for (const auto& [here, there] : {std::pair{Place::ordinary, Place::ordinary},
                                      {Place::host, Place::virtual_memory},
                                      {Place::virtual_memory, Place::host},
                                      {Place::managed, Place::pooled}}) {
      const Allocation& local = kept.emplace_back(here, size);
      const Allocation& remote = kept.emplace_back(there, size);
      pair.send(local, remote);
      if (there == Place::host) continue;
      Region& region = pair.far.open_gpu_region(Range::of(remote.data(), size));
      EXPECT_EQ(RegionKey::decode(region.key).software_only, !has_dmabuf || there == Place::pooled);
      for (int round = 0; round < 4; ++round)
        pair.access(local, remote, region.key, round % 2 == 0 ? FI_WRITE : FI_READ);
      pair.far.close_region(region);
    }
  }
  EXPECT_EQ(gpu_stats().direct_bytes.get() != 0, has_dmabuf);
  EXPECT_NE(gpu_stats().staged_bytes.get(), 0);
  cluster.run_for(second_ns);
}

SCENARIO(Gpu, TheAdapterReachesItThroughDmabuf) { move_every_mix(cluster, true); }
SCENARIO(Gpu, WithoutDmabufItIsStaged) { move_every_mix(cluster, false); }

SCENARIO(Gpu, AReadIsStagedOnceItsHomeRailHasFailed) {
  GpuPair pair(cluster, true, 2);
  const Allocation local(Place::ordinary, 600'005);
  const Allocation remote(Place::ordinary, local.size);
  Region& region = pair.far.open_gpu_region(Range::of(remote.data(), remote.size));
  pair.access(local, remote, region.key, FI_READ);
  pair.near.seat.node.nics[0].lose_carrier();
  pair.poll_ns = millisecond_ns;
  for (int round = 0; round < 3; ++round) pair.access(local, remote, region.key, FI_READ);
  pair.far.close_region(region);
  pair.near.seat.node.nics[0].restore_carrier();
  cluster.run_for(20 * second_ns);
}

SCENARIO(Gpu, AReceiveOutlivesTheRailThatWasReadingIt) {
  GpuPair pair(cluster, true, 2);
  const Allocation from(Place::ordinary, 600'005);
  const Allocation into(Place::ordinary, from.size);
  pair.send(from, into);
  const uint64_t direct_bytes = gpu_stats().direct_bytes.get();
  pair.send(from, into, [&] {
    for (int polls = 0; gpu_stats().direct_bytes.get() == direct_bytes; ++polls) {
      ASSERT_LT(polls, 100'000);
      world().advance(pair.poll_ns);
      for (Rank* one : {&pair.near, &pair.far}) one->progress();
    }
    pair.far.seat.node.nics[0].lose_carrier();
    pair.poll_ns = millisecond_ns;
  });
  pair.far.seat.node.nics[0].restore_carrier();
  cluster.run_for(20 * second_ns);
}

}  // namespace
}  // namespace pinion::sim
