// `pinion doctor` on this node, and its checks on made-up nodes that have the hardware which this one lacks.
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>

#include "api/memory_privileges.h"
#include "command.h"
#include "tools/doctor_report.h"
#include "tools/files.h"
#include "tools/text.h"
#include "unit/device/made_up_node.h"

namespace pinion::test {
namespace {

Result doctor(const Environment& settings, const std::function<void()>& prepare = {}) {
  return run_pinion({"doctor"}, {settings, prepare});
}

TEST(Doctor, FindsThisNodeHealthyAndLeavesTheJobsTraceAlone) {
  const Scratch scratch;
  const Result run = doctor({{"FI_PINION_TRACE", scratch.path("trace")}});
  EXPECT_EQ(run.status, 0) << run.out;
  EXPECT_EQ(run.err, "");
  EXPECT_TRUE(
      says(run.out, {"libpinion-fi.so", "vm.max_map_count", "intact over shared memory", "same file name"}));
  if (has_rdma_device()) {
    EXPECT_TRUE(says(run.out, {"is active", "pinned 64 MiB", "The cache uses", "intact over verbs",
                               "Healthy for verbs jobs"}));
  } else {
    EXPECT_TRUE(says(run.out, {"no RDMA device", "Healthy for jobs on this one node"}));
  }
  EXPECT_TRUE(list_directory(scratch.root()).empty());
}

TEST(Doctor, SaysWhereTheProviderIs) {
  const Scratch scratch;
  const Result run = doctor({{"FI_PROVIDER_PATH", scratch.root()}});
  EXPECT_EQ(run.status, 1);
  EXPECT_TRUE(says(run.out, {"does not find libpinion-fi.so", "export FI_PROVIDER_PATH=", "/.libs"}));
  scratch.write("libpinion-fi.so", "not a library");
  EXPECT_TRUE(
      says(doctor({{"FI_PROVIDER_PATH", scratch.root()}}).out, {"cannot load the provider", "too short"}));
}

TEST(Doctor, NamesASettingThatWouldStopTheJob) {
  const Result run = doctor({{"FI_PINION_CACHE_MAX_SIZE", "lots"}, {"FI_PINION_MONITR", "none"}});
  EXPECT_EQ(run.status, 1);
  EXPECT_EQ(run.err, "");
  EXPECT_TRUE(
      says(run.out, {"FI_PINION_CACHE_MAX_SIZE=lots is not valid", "did you mean FI_PINION_MONITOR?"}));
  EXPECT_TRUE(says(
      doctor(
          {{"FI_PROVIDER", "^tcp,Pinion"}, {"FI_PINION_DEVICE", "mlx9_9"}, {"FI_PINION_TRACE", "/missing/t"}})
          .out,
      {"hides Pinion", "FI_PINION_DEVICE=mlx9_9 does not exist", "cannot write /missing/t: No such file",
       "3 problems"}));
}

TEST(Doctor, NamesEveryBadSetting) {
  const Result run = doctor({{"FI_PINION_TOS", "high"},
                             {"FI_MR_CACHE_MAX_COUNT", "many"},
                             {"FI_PINION_STATS", "maybe"},
                             {"FI_PINION_DEVICE", "mlx9_9"},
                             {"FI_PINION_TRACE", "/tmp"}});
  EXPECT_TRUE(says(run.out, {"FI_PINION_TOS=high is not", "FI_MR_CACHE_MAX_COUNT=many is not",
                             "FI_PINION_STATS=maybe is not", "mlx9_9 does not exist",
                             "cannot write /tmp: Is a directory", "5 problems"}));
}

TEST(Doctor, RefusesEveryTracePathThatTheProviderWould) {
  const Scratch scratch;
  const std::string precious = scratch.write("thesis", "four years of work");
  for (const auto& [path, cause] : {std::pair{precious, "is not a Pinion trace"},
                                    {precious + "/trace", "Not a directory"},
                                    {scratch.path("%p/trace"), "No such file"},
                                    {scratch.path("%j"), "after % only"},
                                    {"/proc/trace", "No such file"}}) {
    const Result run = doctor({{"FI_PINION_TRACE", path}, {"FI_PINION_LINK", "local"}});
    EXPECT_EQ(run.status, 1);
    EXPECT_TRUE(says(run.out, {"FI_PINION_TRACE: cannot write", cause}));
  }
  EXPECT_EQ(contents_of(precious), "four years of work");
}

TEST(Doctor, TooFewDescriptorsAreAProblem) {
  const Result run = doctor({}, [] {
    const rlimit few{64, 64};
    setrlimit(RLIMIT_NOFILE, &few);
  });
  EXPECT_EQ(run.status, 1);
  EXPECT_TRUE(says(run.out, {"may open 64 files", "ulimit -n"}));
  for (const auto& [cpus, severity] : {std::pair{128, Severity::ok}, {512, Severity::warning}}) {
    DoctorReport report;
    check_descriptors(1024, cpus, report);
    EXPECT_EQ(report.count(severity), 1) << cpus;
  }
}

TEST(Doctor, NoticesAProviderThatIsOlderThanTheLibrary) {
  const Scratch scratch;
  ASSERT_EQ(symlink(PINION_BUILD_DIR "/test/tools/.libs/older_provider.so",
                    scratch.path("libpinion-fi.so").c_str()),
            0);
  const Result run = doctor({{"FI_PROVIDER_PATH", scratch.root()}});
  EXPECT_EQ(run.status, 1);
  EXPECT_TRUE(says(run.out, {"only at older API versions", "Upgrade Pinion"}));
}

TEST(Doctor, DeniedCrossMemoryAttachOnlySlowsTheJob) {
  const Result run = doctor({{"FI_PINION_LINK", "local"}}, [] {
    deny_system_call(SYS_process_vm_readv, EPERM);
    deny_system_call(SYS_process_vm_writev, EPERM);
  });
  EXPECT_EQ(run.status, 0);
  EXPECT_TRUE(says(run.out, {"Cross-memory attach is refused", "intact over shared memory", "1 warning"}));
}

TEST(Doctor, AFailedTransferIsAProblem) {
  const Result run = doctor({{"FI_PINION_LINK", "local"}}, [] { deny_system_call(SYS_bind, EACCES); });
  EXPECT_EQ(run.status, 1);
  EXPECT_TRUE(says(run.out, {"A transfer over shared memory failed", "Permission denied"}));
}

TEST(Doctor, SaysWhenUserfaultfdIsRefused) {
  const auto deny = [] { deny_userfaultfd(); };
  if (!has_rdma_device()) {
    EXPECT_TRUE(says(doctor({}, deny).out, {"refuses userfaultfd", "Healthy"}));
    return;
  }
  EXPECT_TRUE(says(doctor({{"FI_PINION_MONITOR", "userfaultfd"}}, deny).out,
                   {"userfaultfd monitor does not work: the userfaultfd system call failed",
                    "Unset FI_PINION_MONITOR", "1 problem"}));
  EXPECT_TRUE(
      says(doctor({}, deny).out, {"Nothing is cached", "/dev/userfaultfd", "FI_PINION_MONITOR=memhooks"}));
}

TEST(Doctor, BriefIsOneLineForEachHost) {
  const auto brief = [](const char* local_rank, const char* option = "--brief") {
    return run_pinion(
        {"doctor", "--brief", option},
        {{{"OMPI_COMM_WORLD_LOCAL_RANK", local_rank}, {"SLURM_LOCALID", "0"}, {"FI_PINION_LINK", "x"}},
         [] { limit_memlock(32768); }});
  };
  const Result first = brief("0");
  EXPECT_EQ(first.status, 1);
  EXPECT_EQ(std::ranges::count(first.out, '\n'), 1);
  EXPECT_TRUE(says(first.out, {": PROBLEM (", "memlock 32 KiB", "FI_PINION_LINK=x"}));
  EXPECT_EQ(brief("1").out, "");
  EXPECT_EQ(brief("0", "--exit-zero").status, 0);
}

class DoctorChecks : public testing::Test {
 protected:
  DoctorChecks() {
    scratch_.add_infiniband("mlx5_0", 100, "ib0", "192.0.2.1/24");
    scratch_.write("proc/meminfo", "MemTotal:       67108864 kB\n");
  }

  void write_device(const std::string& name, const std::string& value) {
    scratch_.write("sys/class/infiniband/mlx5_0/" + name, value + "\n");
  }

  void add_port(const std::string& number, const std::string& state) {
    write_device("ports/" + number + "/state", state);
    write_device("ports/" + number + "/phys_state", "2: Polling");
    write_device("ports/" + number + "/link_layer", "InfiniBand");
    write_device("ports/" + number + "/rate", "100 Gb/sec (4X EDR)");
  }

  std::string outcome_of(const std::function<void(const Node&, DoctorReport&)>& check) {
    DoctorReport report;
    check({scratch_.root(), scratch_.interfaces}, report);
    return findings_text(report.findings, {});
  }

  std::string devices(const Settings& settings = {}) {
    return outcome_of([&](const Node& node, DoctorReport& report) { check_devices(node, settings, report); });
  }

  std::string mlx4_with(const char* log_num_mtt) {
    scratch_.write("sys/module/mlx4_core/parameters/log_num_mtt", log_num_mtt);
    scratch_.write("sys/module/mlx4_core/parameters/log_mtts_per_seg", "3\n");
    return outcome_of(check_translation_table);
  }

  MadeUpNode scratch_;
};

TEST_F(DoctorChecks, ASparePortMayBeDownUnlessItIsTheOneNamed) {
  add_port("2", "1: DOWN");
  EXPECT_TRUE(
      says(devices(), {"mlx5_0:1 is active: InfiniBand, 100 Gb/sec, 192.0.2.1 on ib0", "mlx5_0:2 is down"}));
  EXPECT_TRUE(omits(devices(), "PROBLEM"));
  EXPECT_TRUE(says(devices({.device = "mlx5_0:2"}), {"PROBLEM", "Polling", "Check the cable"}));
  EXPECT_TRUE(says(devices({.device = "mlx5_1"}), {"PROBLEM", "name one of: mlx5_0:1, mlx5_0:2"}));
}

TEST_F(DoctorChecks, SaysWhichNetworkIsChosenAndWhy) {
  scratch_.add_roce("mlx5_1", 200, "eth0", "10.0.0.1/24");
  scratch_.add_infiniband("mlx5_2", 100, "ib1", "198.51.100.1/24");
  EXPECT_TRUE(
      says(devices(), {"Jobs use 192.0.2.0/24", "lowest subnet", "only rail is mlx5_0:1",
                       "mlx5_1:1 (RoCE, 200 Gb/sec) is faster", "FI_PINION_DEVICE=mlx5_0:1,mlx5_2:1"}));
  EXPECT_TRUE(
      says(devices({.device = "eth0,mlx9"}), {"Jobs use 10.0.0.0/24", "names it", "mlx9 does not exist"}));
  EXPECT_TRUE(omits(devices({.device = "eth0,mlx9"}), "PROBLEM"));
  EXPECT_TRUE(
      says(devices({.link = LinkChoice::verbs, .device = "^mlx5_*"}), {"PROBLEM", "excludes every port"}));
}

TEST_F(DoctorChecks, RailsOfOneSubnetNeedArpIgnore) {
  EXPECT_TRUE(omits(devices(), "arp_ignore"));
  scratch_.add_infiniband("mlx5_1", 100, "ib1", "192.0.2.2/24");
  EXPECT_TRUE(says(devices(), {"warning", "arp_ignore lets ib0, ib1 answer", "conf.all.arp_ignore=2"}));
  scratch_.write("proc/sys/net/ipv4/conf/ib0/arp_ignore", "1\n");
  EXPECT_TRUE(says(devices(), {"arp_ignore lets ib1 answer"}));
  scratch_.write("proc/sys/net/ipv4/conf/all/arp_ignore", "2\n");
  EXPECT_TRUE(omits(devices(), "arp_ignore"));
}

TEST_F(DoctorChecks, APortWithoutASubnetManager) {
  add_port("1", "2: INIT");
  EXPECT_TRUE(says(devices(), {"PROBLEM", "opensm"}));
}

TEST_F(DoctorChecks, APortWithoutAnAddress) {
  scratch_.interfaces[0].name = "eth0";
  EXPECT_TRUE(says(devices(), {"PROBLEM", "no IP address", "dev ib0"}));
  scratch_.remove("sys/class/infiniband/mlx5_0/device");
  EXPECT_TRUE(says(devices(), {"PROBLEM", "modprobe ib_ipoib"}));
  write_device("ports/1/link_layer", "Ethernet");
  write_device("ports/1/gids/3", "0000:0000:0000:0000:0000:ffff:c000:0201");
  EXPECT_TRUE(says(devices(), {"ok", "RoCE", "192.0.2.1 on eth0"}));
}

TEST_F(DoctorChecks, MissingDeviceFiles) {
  scratch_.remove("dev/infiniband/rdma_cm");
  EXPECT_TRUE(says(devices(), {"PROBLEM", "modprobe rdma_ucm"}));
  scratch_.remove("dev");
  EXPECT_TRUE(says(devices(), {"PROBLEM", "/dev/infiniband/uverbs0 is missing", "--device"}));
}

TEST_F(DoctorChecks, ForbiddenDeviceFiles) {
  ASSERT_EQ(chmod(scratch_.path("dev/infiniband/uverbs0").c_str(), 0400), 0);
  ASSERT_EQ(chmod(scratch_.root().c_str(), 0755), 0);
  const Subject unprivileged([this] {
    ASSERT_TRUE(geteuid() != 0 || setuid(65534) == 0);
    EXPECT_TRUE(says(devices(), {"PROBLEM", "may not read and write /dev/infiniband/uverbs0", "udev"}));
  });
}

TEST_F(DoctorChecks, Iwarp) {
  write_device("node_type", "4: RNIC");
  EXPECT_TRUE(says(devices(), {"PROBLEM", "iWARP"}));
}

TEST_F(DoctorChecks, NoDeviceIsAProblemOnlyIfVerbsIsDemanded) {
  scratch_.remove("sys");
  EXPECT_TRUE(omits(devices(), "PROBLEM"));
  EXPECT_TRUE(says(devices({.link = LinkChoice::verbs}), {"PROBLEM", "no RDMA device"}));
}

TEST_F(DoctorChecks, TheMlx4TableMustCoverTwiceTheRam) {
  if (getpagesize() != 4096) GTEST_SKIP() << "the figures are for 4 KiB pages";
  EXPECT_EQ(outcome_of(check_translation_table), "");
  EXPECT_TRUE(says(mlx4_with("20\n"), {"PROBLEM", "can register 32 GiB", "64 GiB of RAM",
                                       "options mlx4_core log_num_mtt=22 log_mtts_per_seg=3"}));
  EXPECT_TRUE(says(mlx4_with("21\n"), {"warning"}));
  EXPECT_TRUE(says(mlx4_with("22\n"), {"  ok "}));
  EXPECT_TRUE(says(mlx4_with("0\n"), {"  ok ", "by itself"}));
}

TEST_F(DoctorChecks, FewMappings) {
  for (const auto& [limit, verdict] :
       {std::pair{"500", "PROBLEM"}, {"10000", "warning"}, {"65530", "  ok "}}) {
    scratch_.write("proc/sys/vm/max_map_count", limit);
    EXPECT_TRUE(says(outcome_of(check_map_count), {verdict, "vm.max_map_count"}));
  }
}

}  // namespace
}  // namespace pinion::test
