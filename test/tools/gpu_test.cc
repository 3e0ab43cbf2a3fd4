// What `pinion doctor` and `pinion stat` say of GPUs.
#include "command.h"
#include "observe/stats.h"

namespace pinion::test {
namespace {

TEST(GpuTools, DoctorNamesThePathOfEachGpuAndTheCure) {
  const Result run = run_pinion(
      {"doctor"}, {{{"LD_LIBRARY_PATH", PINION_BUILD_DIR "/test/gpu/.libs"}, {"FI_PINION_GPU_IPC", "no"}}});
  EXPECT_EQ(run.status, 0) << run.out;
  EXPECT_TRUE(
      says(run.out, {"GPU 0 (Fake GPU): staged through host memory within this node", "GPU 1 (Fake GPU)"}));
  if (has_rdma_device()) {
    EXPECT_TRUE(says(run.out, {"dmabuf: the adapter cannot register it", "modprobe nvidia-peermem"}));
  } else {
    EXPECT_TRUE(says(run.out, {"Unset FI_PINION_GPU_IPC"}));
    EXPECT_TRUE(says(run_pinion({"doctor"}, {{{"LD_LIBRARY_PATH", PINION_BUILD_DIR "/test/gpu/.libs"}}}).out,
                     {"GPU 0 (Fake GPU): CUDA IPC within this node."}));
  }
}

TEST(GpuTools, StatShowsBytesByPathAndBothCaches) {
  const Subject idle([] { gpu_stats(); });
  EXPECT_TRUE(omits(stat_of(idle.pid()), "GPU"));
  const Subject busy([] {
    GpuStats& stats = gpu_stats();
    stats.ipc_bytes.set(3 << 20);
    stats.staged_bytes.set(5 << 10);
    stats.ipc_cache.hits.set(41);
    stats.registration_cache.invalidations.set(17);
    stats.registration_cache.bytes.set(2 << 20);
  });
  EXPECT_TRUE(says(stat_of(busy.pid()), {"3 MiB by IPC, 0 B by the adapter, 5 KiB staged",
                                         "ipc             41       0      0        0        0    0 B",
                                         "registration     0       0     17        0        0  2 MiB"}));
  EXPECT_TRUE(says(run_pinion({"stat", "--json", busy.id()}).out,
                   {R"("gpu":{"bytes":{"ipc":3145728,"direct":0,"staged":5120},"ipc_cache":{"hits":41,)"}));
  EXPECT_TRUE(says(run_pinion({"stat", "--prometheus", busy.id()}).out,
                   {R"(path="ipc"} 3145728)", R"(cache="registration"} 17)"}));
}

}  // namespace
}  // namespace pinion::test
