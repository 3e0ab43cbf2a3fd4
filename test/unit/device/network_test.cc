// The choice of network and port, on made-up nodes.
#include <gtest/gtest.h>

#include <memory>

#include "config/device_list.h"
#include "made_up_node.h"
#include "network/networks.h"
#include "prov/nic_attributes.h"
#include "prov/traffic_class.h"

namespace pinion::test {
namespace {

class Networks : public testing::Test, protected MadeUpNode {
 protected:
  [[nodiscard]] std::vector<Port> ports() const { return discover_ports(root(), interfaces, numa_node); }
  [[nodiscard]] NetworkChoice choose(const std::string& setting = "") const {
    return choose_networks(ports(), setting, source, has_route);
  }
  // "a b | c" is a network of two rails, and then one of one.
  [[nodiscard]] std::string order(const std::string& setting = "") const {
    std::string text;
    for (const Network& network : choose(setting).networks) {
      if (!text.empty()) text += "| ";
      for (const Port& rail : network.rails) text += rail.device + " ";
    }
    return text.substr(0, text.size() - 1);
  }
  [[nodiscard]] std::string home_address(const std::string& setting = "") const {
    return choose(setting).networks.at(0).rails.at(0).interfaces.at(0).address.ip_text();
  }
  [[nodiscard]] std::string reason(const std::string& setting = "") const {
    return choose(setting).networks.at(0).reason;
  }
  [[nodiscard]] std::string warning(const std::string& setting = "") const {
    const NetworkChoice choice = choose(setting);
    return choice.faster_port_than(choice.networks.at(0)).value_or("");
  }

  unsigned numa_node = 0;
  std::optional<Address> source;
  RouteTest has_route = [](const Interface&, const Interface&) { return false; };
};

TEST_F(Networks, InfinibandComesBeforeEthernetThenRateThenSubnet) {
  add_roce("a", 25, "eth0", "10.0.0.7/24");
  EXPECT_EQ(reason(), "it is the only one");
  add_roce("b", 100, "eth1", "10.9.0.7/24");
  EXPECT_EQ(order(), "b | a");
  EXPECT_EQ(reason(), "it has the highest rate");
  add_roce("c", 100, "eth2", "10.8.0.200/24");
  EXPECT_EQ(order(), "c | b | a");
  EXPECT_EQ(reason(), "it has the lowest subnet among equals");
  EXPECT_EQ(warning(), "");
  add_infiniband("d", 56, "ib0", "172.16.3.7/16");
  EXPECT_EQ(order(), "d | c | b | a");
  EXPECT_EQ(reason(), "InfiniBand comes before Ethernet");
  EXPECT_EQ(choose().networks[0].subnet_text(), "172.16.0.0/16");
}

TEST_F(Networks, PassingOverAFasterPortIsSaidUnlessTheUserChose) {
  add_roce("a", 25, "eth0", "10.0.0.7/24");
  add_infiniband("b", 200, "ib0", "");
  EXPECT_EQ(
      warning(),
      "a:1 (RoCE, 25 Gb/sec) is used, although b:1 (InfiniBand, 200 Gb/sec) is faster: that one is active "
      "but has no IP address, which Pinion needs to connect");
  for (const char* setting : {"a", "^b", "^ib0"}) EXPECT_EQ(warning(setting), "") << setting;
  set("b", "ports/1/state", "1: DOWN");
  EXPECT_EQ(warning(), "");
  add_infiniband("c", 10, "ib1", "10.1.0.7/24");
  EXPECT_EQ(warning(), "c:1 (InfiniBand, 10 Gb/sec) is used, although a:1 (RoCE, 25 Gb/sec) is faster");
}

// Two sockets of four NUMA nodes each, numbered with a gap. Most ranks share a node with no port.
TEST_F(Networks, DistanceChoosesTheHomeRailAndNeverTheNetwork) {
  const std::vector<unsigned> nodes{0, 1, 2, 3, 8, 9, 10, 11};
  for (const unsigned from : nodes) {
    std::string row;
    for (const unsigned to : nodes) row += from == to ? "10 " : from / 8 == to / 8 ? "12 " : "32 ";
    write(fmt::format("sys/devices/system/node/node{}/distance", from), row + "\n");
  }
  write("sys/devices/system/node/online", "0-3,8-11\n");
  add_infiniband("a", 200, "ib0", "10.1.0.1/16");
  add_infiniband("b", 200, "ib1", "10.1.0.2/16");
  add_infiniband("c", 200, "ib2", "10.2.0.1/16");
  set("a", "device/numa_node", "1");
  set("b", "device/numa_node", "10");
  set("c", "device/numa_node", "9");
  for (const unsigned node : nodes) {
    numa_node = node;
    EXPECT_EQ(order(), node < 8 ? "a b | c" : "b a | c") << node;
  }
}

TEST_F(Networks, ASlowerPortOfTheSubnetIsARailButNotHome) {
  add_roce("a", 25, "eth0", "10.0.0.1/24");
  add_roce("b", 100, "eth1", "10.0.0.2/24");
  set("a", "device/numa_node", "0");
  set("b", "device/numa_node", "1");
  EXPECT_EQ(order(), "b a");
}

TEST_F(Networks, EqualPortsWithRoutesToEachOtherAreRailsOfOne) {
  add_roce("a", 400, "rail0", "10.1.0.1/31");
  add_roce("b", 400, "rail1", "10.2.0.1/31");
  add_roce("c", 400, "front", "10.3.0.1/24");
  add_roce("d", 25, "admin", "10.4.0.1/24");
  EXPECT_EQ(order(), "a | b | c | d");
  has_route = [](const Interface& from, const Interface&) { return from.name != "front"; };
  EXPECT_EQ(order(), "a b | c | d");
}

TEST_F(Networks, TheAddressThatAProgramNeedsComesFirst) {
  add_infiniband("a", 200, "ib0", "10.1.0.1/16");
  add_roce("b", 25, "eth0", "10.2.0.1/16");
  add_gid("b", 3, "eth0.7", "10.7.0.1/16");
  source = interface_at("", "10.7.0.1/16").address;
  EXPECT_EQ(order(), "b | a");
  EXPECT_EQ(home_address(), "10.7.0.1");
  EXPECT_EQ(order("a"), "a");
  source = interface_at("", "192.0.2.1/24").address;
  EXPECT_EQ(order(), "a | b");
}

TEST_F(Networks, LinkLocalAddressesComeLastAndJoinNothing) {
  add_infiniband("a", 200, "ib0", "fe80::1/64");
  add_infiniband("b", 200, "ib1", "fe80::2/64");
  add_roce("c", 25, "eth0", "fe80::3/64");
  add_gid("c", 3, "eth0", "fd00::1/64");
  add_gid("c", 4, "eth0", "192.168.0.1/24");
  EXPECT_EQ(order(), "c | a | b");
  EXPECT_EQ(home_address(), "192.168.0.1");
}

TEST_F(Networks, TheSettingNamesDevicesPortsInterfacesAndSubnets) {
  add_roce("mlx5_0", 100, "eth0", "10.0.0.1/24");
  add_roce("mlx5_1", 100, "eth1", "10.1.0.1/24");
  add_roce("mlx5_10", 100, "eth10", "10.10.0.1/24");
  add_infiniband("hca", 100, "ib0", "10.20.0.1/24");
  for (const auto& [setting, expected] : {std::pair{"mlx5_1", "mlx5_1"},
                                          {"MLX5_1:1", "mlx5_1"},
                                          {"mlx5_1,mlx5_0", "mlx5_1 mlx5_0"},
                                          {"eth10,mlx5_0/1", "mlx5_10 mlx5_0"},
                                          {"eth0,ib0", "mlx5_0 | hca"},
                                          {"10.0.0.0/15", "mlx5_0 mlx5_1"},
                                          {"10.10.0.1", "mlx5_10"},
                                          {"mlx5_*,^eth1", "mlx5_0 mlx5_10"},
                                          {"^hca,mlx5_0", "mlx5_1 | mlx5_10"},
                                          {"^*", ""},
                                          {"mlx5", ""},
                                          {"mlx5_1:2", ""}}) {
    EXPECT_EQ(order(setting), expected) << setting;
  }
  EXPECT_EQ(choose("mlx5_0,mlx9,^mlx8").unknown_names, std::vector<std::string>{"mlx9"});
}

TEST_F(Networks, AChildInterfaceCanBeChosen) {
  add_infiniband("a", 100, "ib0", "10.1.0.1/16");
  add_ipoib("ib0.8001", "10.5.0.1/16");
  add_roce("b", 100, "eth0", "10.2.0.1/16");
  add_gid("b", 5, "eth0.100", "10.6.0.1/16");
  EXPECT_EQ(home_address(), "10.1.0.1");
  EXPECT_EQ(home_address("ib0.8001"), "10.5.0.1");
  EXPECT_EQ(home_address("^ib0"), "10.5.0.1");
  EXPECT_EQ(home_address("b"), "10.2.0.1");
  EXPECT_EQ(home_address("eth0.100"), "10.6.0.1");
  EXPECT_EQ(choose("eth0.100").networks[0].rails[0].interfaces.size(), 1U);
}

TEST_F(Networks, AContainersAddressIsFoundBehindThoseOfOthers) {
  add_roce("a", 100, "eth0", "");
  for (int index = 2; index < 40; ++index) set("a", fmt::format("ports/1/gids/{}", index), "::");
  add_gid("a", 40, "net1", "10.0.0.9/24");
  EXPECT_EQ(home_address(), "10.0.0.9");
}

TEST_F(Networks, ANicOutlivesTheInfoThatItWasCopiedFrom) {
  add_infiniband("a", 100, "ib0", "10.1.0.1/16");
  set("a", "ports/1/rate", "2.5 Gb/sec (1X SDR)");
  set_driver("a", "mlx5_core");
  fi_info* original = fi_allocinfo();
  original->nic = describe_nic(ports().at(0), true, root());
  const std::unique_ptr<fi_info, decltype(&fi_freeinfo)> copy(fi_dupinfo(original), fi_freeinfo);
  fi_freeinfo(original);
  ASSERT_NE(copy->nic, nullptr);
  EXPECT_STREQ(copy->nic->device_attr->driver, "mlx5_core");
  EXPECT_EQ(copy->nic->link_attr->speed, 2'500'000'000U);
  EXPECT_EQ(copy->nic->bus_attr->bus_type, FI_BUS_PCI);
  EXPECT_EQ(copy->nic->bus_attr->attr.pci.bus_id, 0x30);
  EXPECT_EQ(copy->nic->bus_attr->attr.pci.function_id, 1);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "pci: 0000:30:00.1\n", fi_tostr(copy.get(), FI_TYPE_INFO));
  fid_nic* hidden = describe_nic(ports().at(0), false, root());
  EXPECT_NE(hidden->bus_attr->bus_type, FI_BUS_PCI);
  fi_close(&hidden->fid);
}

TEST(DeviceLists, AreReadAsPeopleTypeThem) {
  for (const auto& [typed, meant] : {std::pair{"mlx5_0:1, mlx5_1:1,", "mlx5_0:1,mlx5_1:1"},
                                     {"ib0 ib1;ib2", "ib0,ib1,ib2"},
                                     {"'ib0', \"ib1\"", "ib0,ib1"},
                                     {"^ eth0, eth1", "^eth0,^eth1"},
                                     {"^eth0,^eth1", "^eth0,^eth1"},
                                     {"=mlx5_0,mlx5_1", "mlx5_0,mlx5_1"},
                                     {"^=mlx5_2", "^mlx5_2"},
                                     {"rxe0/1", "rxe0:1"},
                                     {"fd00::/64,10.0.0.0/8", "fd00::/64,10.0.0.0/8"}}) {
    EXPECT_EQ(text_of(parse_device_list(typed).value_or(DeviceList{})), meant);
  }
  for (const char* typed :
       {"^", ",", "0,1", "a:0", "a:256", "a:1:2", ":1", "a^b", "10.0.0.0/33", "10.0.0", "/dev/x"})
    EXPECT_FALSE(parse_device_list(typed)) << typed;
}

TEST(TrafficClass, OnlyADscpIsAppliedAndTheSettingWins) {
  EXPECT_EQ(tos_for(fi_tc_dscp_set(26), {}), 104);
  EXPECT_EQ(tclass_in_effect(fi_tc_dscp_set(26), {}), fi_tc_dscp_set(26));
  for (const uint32_t other : {uint32_t{FI_TC_UNSPEC}, uint32_t{FI_TC_LOW_LATENCY}, fi_tc_dscp_set(64)}) {
    EXPECT_FALSE(tos_for(other, {}));
    EXPECT_EQ(tclass_in_effect(other, {}), FI_TC_UNSPEC);
  }
  EXPECT_EQ(tos_for(fi_tc_dscp_set(8), {.tos = 106}), 106);
  EXPECT_EQ(tclass_in_effect(FI_TC_UNSPEC, {.tos = 106}), fi_tc_dscp_set(26));
}

}  // namespace
}  // namespace pinion::test
