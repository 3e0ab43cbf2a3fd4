#include "device/device.h"

#include <poll.h>
#include <sys/wait.h>

#include "base/error.h"
#include "base/os/system.h"
#include "device/cm.h"
#include "device/ports.h"
#include "made_up_node.h"
#include "mock_verbs.h"
#include "observe/log.h"

namespace pinion::test {
namespace {

using Adapter = MockVerbs;

class Ports : public MockVerbs {
 protected:
  Ports() {
    node.add_infiniband("mock0", 100, "ib0", "10.0.0.1/24");
    node.path("sys/class/infiniband/mock0").copy(device.ibdev_path, sizeof device.ibdev_path - 1);
  }
  [[nodiscard]] size_t count_networks(const Settings& settings = {}) const {
    return usable_networks(discover_ports(node.root(), node.interfaces, 0), settings).networks.size();
  }
  [[nodiscard]] std::string refusal_of(const std::string& setting) const;

  MadeUpNode node;
};

std::string error_from(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

#define EXPECT_SAYS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

std::string Ports::refusal_of(const std::string& setting) const {
  return error_from([&] { std::ignore = count_networks({.device = setting}); });
}

TEST_F(Ports, IwarpIsRefusedWithAMessage) {
  device.transport_type = IBV_TRANSPORT_IWARP;
  node.set("mock0", "node_type", "4: RNIC");
  EXPECT_SAYS(refusal_of("mock0"), "iWARP, which Pinion does not support");
  EXPECT_SAYS(error_from([] { Device("mock0", 1); }), "iWARP is not supported");
}

TEST_F(Ports, NamingNoUsablePortSaysWhatThereIs) {
  node.add_infiniband("other", 100, "ib1", "10.0.0.2/24");
  for (const char* wanted : {"mock", "mock0:3", "other"}) {
    EXPECT_SAYS(refusal_of(wanted), std::string("FI_PINION_DEVICE=") + wanted);
    EXPECT_SAYS(refusal_of(wanted), "mock0:1 is active on ib0; other:1 has no driver");
  }
  EXPECT_EQ(refusal_of("other,mock0"), "no error");
  EXPECT_EQ(refusal_of("^mock0"), "no error");
}

TEST_F(Ports, ChoosingOpensNone) {
  open_error = EACCES;
  EXPECT_EQ(count_networks(), 1U);
  EXPECT_SAYS(error_from([] { Device("mock0", 1); }), "FI_PINION_DEVICE=^mock0");
}

TEST_F(Ports, UnusablePortsAreWorthAWarningOnlyIfOneIsRequired) {
  node.set("mock0", "ports/1/state", "1: DOWN");
  const uint64_t before = warning_count();
  EXPECT_EQ(count_networks(), 0U);
  EXPECT_EQ(warning_count(), before);
  EXPECT_EQ(count_networks({.link = LinkChoice::verbs}), 0U);
  EXPECT_EQ(warning_count(), before + 1);
}

TEST_F(Ports, ManaGetsNoInlineSends) {
  node.set_driver("mock0", "mana");
  EXPECT_EQ(Device("mock0", 1).create_queue_pair({.inline_data = true}, 1).inline_bytes, 0U);
}

TEST_F(Ports, Mlx5WithoutItsLocksIsRefused) {
  const auto open_with = [](const char* value) {
    setenv("MLX5_SINGLE_THREADED", value, 1);
    std::string error = error_from([] { Device("mock0", 1); });
    unsetenv("MLX5_SINGLE_THREADED");
    return error;
  };
  EXPECT_EQ(open_with("1"), "no error");
  node.set_driver("mock0", "mlx5_core");
  EXPECT_SAYS(open_with("1"), "MLX5_SINGLE_THREADED=1");
  EXPECT_EQ(open_with("0"), "no error");
}

TEST_F(Adapter, LimitsComeFromTheDevice) {
  attributes.max_sge = 13;
  attributes.max_sge_rd = 0;
  attributes.max_qp_rd_atom = 256;
  attributes.max_qp_init_rd_atom = 4;
  port.max_msg_sz = 8 << 20;
  const DeviceLimits limits = Device("mock0", 1).capacity();
  EXPECT_EQ(limits.write_pieces, 13U);
  EXPECT_EQ(limits.read_pieces, 1U);
  EXPECT_EQ(limits.reads_served, 16);
  EXPECT_EQ(limits.reads_issued, 4);
  EXPECT_EQ(limits.transfer_bytes, 8U << 20);
  EXPECT_EQ(limits.shared_receives, 32768U);
}

TEST_F(Adapter, ASharedQueueNeedsBothKernelAndDriver) {
  srq_error = EOPNOTSUPP;
  EXPECT_EQ(Device("mock0", 1).capacity().shared_receives, 0U);
  srq_error = attributes.max_srq = 0;
  EXPECT_EQ(Device("mock0", 1).capacity().shared_receives, 0U);
}

TEST_F(Adapter, PinsWithExactlyTheRightsAskedFor) {
  Device adapter("mock0", 1, RelaxedOrdering::never);
  char byte = 0;
  MemoryKeys keys;
  for (const Access access : {Access::local_read, Access::remote_read, Access::remote_write}) {
    ASSERT_EQ(adapter.pin(&byte, 1, access, keys), 0);
    EXPECT_EQ(keys.rkey, 22U);
    adapter.unpin(keys);
  }
  EXPECT_EQ(pinned_access,
            (std::vector{0, int{IBV_ACCESS_REMOTE_READ}, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE}));
  pin_error = EFAULT;
  EXPECT_EQ(adapter.pin(&byte, 1, Access::local_write, keys), EFAULT);
}

TEST_F(Adapter, OrderingIsRelaxedWherePeersWriteOnlyOnRequest) {
  const auto relaxes = [this](RelaxedOrdering setting, Access access) {
    Device adapter("mock0", 1, setting);
    char byte = 0;
    MemoryKeys keys;
    EXPECT_EQ(adapter.pin(&byte, 1, access, keys), 0);
    adapter.unpin(keys);
    return (pinned_access.back() & IBV_ACCESS_RELAXED_ORDERING) != 0;
  };
  EXPECT_TRUE(relaxes(RelaxedOrdering::automatic, Access::local_write | Access::remote_read));
  EXPECT_FALSE(relaxes(RelaxedOrdering::automatic, Access::local_write | Access::remote_write));
  EXPECT_TRUE(relaxes(RelaxedOrdering::always, Access::remote_write));
}

TEST_F(Adapter, InlineSizeIsFoundByTrialOnce) {
  for (const auto& [limit, expected] : {std::pair(1000U, 124U), {101U, 96U}, {48U, 48U}, {0U, 0U}}) {
    qp_error = [most = limit](const ibv_qp_init_attr& wanted) {
      return wanted.cap.max_inline_data > most ? EINVAL : 0;
    };
    Device adapter("mock0", 1);
    EXPECT_EQ(adapter.create_queue_pair({.inline_data = true}, 1).inline_bytes, expected);
    inline_trials.clear();
    EXPECT_TRUE(adapter.create_queue_pair({.inline_data = true}, 2).handle);
    EXPECT_EQ(inline_trials, std::vector{expected});
  }
}

TEST_F(Adapter, AShortageOfMemoryDoesNotShrinkLaterQueuePairs) {
  Device adapter("mock0", 1);
  qp_error = [](const ibv_qp_init_attr& wanted) { return wanted.cap.max_inline_data > 32 ? ENOMEM : 0; };
  EXPECT_EQ(adapter.create_queue_pair({.inline_data = true}, 1).inline_bytes, 32U);
  qp_error = [](const ibv_qp_init_attr&) { return 0; };
  EXPECT_EQ(adapter.create_queue_pair({.inline_data = true}, 2).inline_bytes, 124U);
}

TEST_F(Adapter, QueuePairsGetOurTimersAndTheAgreedReadDepths) {
  rdma_cm_id id{};
  ibv_qp qp{};
  ASSERT_EQ(
      send_confirmation(id, qp, {{.issued = 3, .served = 5}, ack_timeout_for(5 * second_ns), 12, 104, 3}), 0);
  ASSERT_EQ(transitions.size(), 3U);
  EXPECT_EQ(transitions[1].qp_state, IBV_QPS_RTR);
  EXPECT_EQ(transitions[1].min_rnr_timer, 12);
  EXPECT_EQ(transitions[1].ah_attr.grh.traffic_class, 104);
  EXPECT_EQ(transitions[1].ah_attr.sl, 3);
  EXPECT_EQ(transitions[1].max_dest_rd_atomic, 5);
  EXPECT_EQ(transitions[2].max_rd_atomic, 3);
  EXPECT_EQ(transitions[2].rnr_retry, 7);
  EXPECT_EQ(transitions[2].timeout, 17);  // eight tries of 0.54 s
  EXPECT_EQ(ack_timeout_for(0), 10);      // 0 would mean never
  EXPECT_EQ(ack_timeout_for(UINT64_MAX), 31);
}

TEST(Descriptors, AForkedChildDoesNotHoldAKeptOneOpen) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const FileDescriptor reader(ends[0]);
  FileDescriptor writer(ends[1]);
  const KeptFromChildren kept(writer.get());
  const pid_t child = fork();
  if (child == 0) _exit(static_cast<int>(sleep(60)));
  ASSERT_GT(child, 0);
  writer.reset();
  pollfd closed{.fd = reader.get()};
  EXPECT_EQ(poll(&closed, 1, 30'000), 1);
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

struct Recorder final : DeviceObserver {
  void on_last_receive(uint32_t key) noexcept override { heard += "last" + std::to_string(key) + " "; }
  void on_queue_pair_fault(uint32_t key, const char* /*what*/) noexcept override {
    heard += "fault" + std::to_string(key) + " ";
  }
  void on_fatal(const char* /*what*/) noexcept override { heard += "fatal "; }
  std::string heard;
};

TEST_F(Adapter, EventsReachOnlyTheObserverThatOwnsTheQueue) {
  Recorder owner;
  Recorder other;
  {
    Device adapter("mock0", 1);
    adapter.add_observer(owner);
    adapter.add_observer(other);
    ibv_cq cq{.cq_context = static_cast<DeviceObserver*>(&owner)};
    const QueuePair qp = adapter.create_queue_pair({.cq = &cq}, 7);
    for (const auto type : {IBV_EVENT_COMM_EST, IBV_EVENT_QP_FATAL, IBV_EVENT_QP_LAST_WQE_REACHED}) {
      raise({.element = {.qp = qp.handle.get()}, .event_type = type});
    }
    raise({.element = {.cq = &cq}, .event_type = IBV_EVENT_CQ_ERR});
    raise({.event_type = IBV_EVENT_DEVICE_FATAL});
  }
  EXPECT_EQ(owner.heard, "fault7 last7 fatal fatal ");
  EXPECT_EQ(other.heard, "fatal ");
}

}  // namespace
}  // namespace pinion::test
