// What fi_getinfo offers on a node with several networks, and the class of the packets that then leave it.
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/ip.h>

#include "api/transfers.h"
#include "links/guest_network.h"

namespace pinion::test {
namespace {

class Choice : public GuestNetwork {};

// "fabric domain" for each entry.
std::vector<std::string> offered(const char* setting, const char* destination = nullptr,
                                 const char* fabric = nullptr) {
  setenv("FI_PINION_DEVICE", setting, 1);
  const Owned<fi_info> hints = make_hints();
  if (fabric != nullptr) hints->fabric_attr->name = strdup(fabric);
  fi_info* first = nullptr;
  if (fi_getinfo(api_version, destination, nullptr, 0, hints.get(), &first) != 0) return {};
  const Owned<fi_info> owner(first);
  std::vector<std::string> entries;
  for (const fi_info* info = first; info != nullptr; info = info->next) {
    entries.push_back(std::string(info->fabric_attr->name) + " " + info->domain_attr->name);
    EXPECT_TRUE(info->nic != nullptr && info->nic->link_attr->speed != 0) << entries.back();
  }
  return entries;
}

using Entries = std::vector<std::string>;

TEST_F(Choice, OnlyTheRailsOfOneNetworkShareAFabric) {
  run_processes({.ranks = 1}, [](Process&) {
    const char* cabled = "^rxe0,c0,d0";
    EXPECT_EQ(offered(cabled), (Entries{"pinion rxe_a0", "pinion rxe_b0", "pinion-10.78.1.0/24 rxe_a1",
                                        "pinion-10.78.1.0/24 rxe_b1"}));
    EXPECT_EQ(offered(cabled, nullptr, "pinion"), (Entries{"pinion rxe_a0", "pinion rxe_b0"}));
    EXPECT_EQ(offered(cabled, nullptr, "pinion-10.78.1.0/24").size(), 2U);
    EXPECT_EQ(offered(cabled, "10.78.1.77").at(0), "pinion rxe_a1");
    EXPECT_EQ(offered("a1,rxe_a0"), (Entries{"pinion rxe_a1", "pinion rxe_a0"}));
    EXPECT_EQ(
        Endpoint({.hints = [](fi_info& hints) { hints.domain_attr->name = strdup("rxe_a0"); }}).name().ip(),
        "10.78.0.1");
    EXPECT_EQ(Endpoint().name().ip(), "10.78.1.1");
  });
}

TEST_F(Choice, PortsWithRoutesToEachOtherAreOneNetwork) {
  build("routed");
  run_processes({.ranks = 1}, [](Process&) {
    EXPECT_EQ(offered("^rxe0,b?,a1"),
              (Entries{"pinion rxe_a0", "pinion-10.79.1.0/24 rxe_c0", "pinion-10.79.1.0/24 rxe_d0"}));
  });
}

TEST_F(Choice, ANameThatIsMissingFromAListIsAWarning) {
  Job job = between("a0,mlx9_9", "b0");
  job.must_warn = {"only rxe_a0:1 can be used; there is no mlx9_9"};
  run_ranks({.job = job}, [](Rank& r) { expect_messages_flow(r, r.other); });
}

// The DSCP of the first large packet that arrives at the guest's own interface `port`.
class Tap {
 public:
  explicit Tap(const char* port) : socket_(socket(AF_PACKET, SOCK_DGRAM | SOCK_NONBLOCK, 0)) {
    const sockaddr_ll own{AF_PACKET, htons(ETH_P_IP), static_cast<int>(if_nametoindex(port))};
    must(bind(socket_, reinterpret_cast<const sockaddr*>(&own), sizeof own));
  }
  ~Tap() { close(socket_); }

  [[nodiscard]] int dscp() const {
    for (iphdr header{}; recv(socket_, &header, sizeof header, 0) > 0;) {
      if (ntohs(header.tot_len) > 1000) return header.tos >> 2;
    }
    return -1;
  }

 private:
  int socket_;
};

void expect_dscp_from_peer(Rank& r, int expected) {
  const Tap tap(r.rank == 0 ? "a0" : "b0");
  r.barrier();
  expect_messages_flow(r, r.other);
  EXPECT_EQ(tap.dscp(), expected);
}

TEST_F(Choice, EachSidesTrafficClassReachesTheWire) {
  const Options of_domain{.hints = [](fi_info& hints) { hints.domain_attr->tclass = fi_tc_dscp_set(26); }};
  const Options of_endpoint{.hints = [](fi_info& hints) {
    hints.domain_attr->tclass = fi_tc_dscp_set(26);
    hints.tx_attr->tclass = fi_tc_dscp_set(10);
  }};
  RankJob setup{.job = between("a0", "b0"), .rank_options = {{0, of_domain}, {1, of_endpoint}}};
  run_ranks(setup, [](Rank& r) { expect_dscp_from_peer(r, r.rank == 0 ? 10 : 26); });
  setup.job.settings = {{"FI_PINION_TOS", "32"}, {"FI_PINION_SERVICE_LEVEL", "3"}};
  run_ranks(setup, [](Rank& r) { expect_dscp_from_peer(r, 8); });
}

}  // namespace
}  // namespace pinion::test
