// Hint matching, and the resolution of nodes and services.
#include <netinet/in.h>

#include "api/objects.h"

namespace pinion::test {
namespace {

using Change = std::function<void(fi_info&)>;

constexpr int rma_mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

// Null if nothing matches.
Owned<fi_info> ask(const Change& change, const char* node = nullptr, const char* service = nullptr,
                   uint64_t flags = 0, uint32_t version = api_version) {
  const Owned<fi_info> hints(fi_allocinfo());
  hints->fabric_attr->prov_name = strdup("pinion");
  hints->domain_attr->mr_mode = rma_mr_mode;
  if (change) change(*hints);
  fi_info* info = nullptr;
  const int result = fi_getinfo(version, node, service, flags, hints.get(), &info);
  EXPECT_TRUE(result == 0 || result == -FI_ENODATA) << result;
  return Owned<fi_info>(info);
}

std::string port_of(const void* address) {
  return std::to_string(ntohs(static_cast<const sockaddr_in*>(address)->sin_port));
}

TEST(Getinfo, OffersReliableEndpointsAndNothingLayeredOverThem) {
  alone([] {
    fi_info* first = nullptr;
    must(fi_getinfo(api_version, nullptr, nullptr, 0, nullptr, &first));
    const Owned<fi_info> all(first);
    std::vector<fi_ep_type> types;
    for (const fi_info* info = first; info != nullptr; info = info->next) {
      if (!contains(info->fabric_attr->prov_name, "pinion")) continue;
      EXPECT_STREQ(info->fabric_attr->prov_name, "pinion");
      EXPECT_EQ(info->mode, 0);
      EXPECT_EQ(info->domain_attr->mr_mode, rma_mr_mode);
      EXPECT_NE(info->src_addr, nullptr);
      types.push_back(info->ep_attr->type);
    }
    EXPECT_EQ(types, (std::vector{FI_EP_RDM, FI_EP_MSG}));
    EXPECT_FALSE(ask(
        [](fi_info& hints) { free(std::exchange(hints.fabric_attr->prov_name, strdup("pinion;ofi_rxm"))); }));
  });
}

TEST(Getinfo, AcceptsItsOwnAnswerAsHints) {
  alone([] {
    const auto offer = ask({});
    ASSERT_TRUE(offer);
    fi_info* again = nullptr;
    must(fi_getinfo(api_version, nullptr, nullptr, 0, offer.get(), &again));
    EXPECT_EQ(Owned<fi_info>(again)->caps, offer->caps);
  });
}

TEST(Getinfo, OnlyRdmEndpointsAreScalable) {
  alone([] {
    const std::vector<Change> wishes{[](fi_info& hints) { hints.caps = FI_MSG | FI_NAMED_RX_CTX; },
                                     [](fi_info& hints) { hints.ep_attr->rx_ctx_cnt = 4; },
                                     [](fi_info& hints) { hints.domain_attr->max_ep_tx_ctx = 4; }};
    for (const Change& wish : wishes) {
      const auto all = ask(wish);
      ASSERT_TRUE(all);
      EXPECT_NE(all->tx_attr->caps & FI_NAMED_RX_CTX, 0U);
      for (const fi_info* info = all.get(); info != nullptr; info = info->next)
        EXPECT_EQ(info->ep_attr->type, FI_EP_RDM);
      EXPECT_FALSE(ask([&](fi_info& hints) { wish(hints), hints.ep_attr->type = FI_EP_MSG; }));
    }
    EXPECT_EQ(ask(wishes[1])->ep_attr->rx_ctx_cnt, 4U);
    EXPECT_EQ(ask([](fi_info& hints) { hints.caps = FI_MSG; })->caps & FI_NAMED_RX_CTX, 0U);
  });
}

TEST(Getinfo, EnablesOnlyWhatWasAskedFor) {
  alone([] {
    const auto tagged = ask([](fi_info& hints) { hints.caps = FI_TAGGED | FI_SEND; });
    ASSERT_TRUE(tagged);
    EXPECT_EQ(tagged->caps & (FI_MSG | FI_TAGGED | FI_RMA | FI_SEND | FI_RECV | FI_DIRECTED_RECV),
              FI_TAGGED | FI_SEND);
    EXPECT_EQ(tagged->domain_attr->mr_mode, 0);
    const auto rma = ask([](fi_info& hints) { hints.caps = FI_RMA; });
    ASSERT_TRUE(rma);
    EXPECT_EQ(rma->caps & (FI_READ | FI_REMOTE_WRITE | FI_SEND | FI_RMA_EVENT), FI_READ | FI_REMOTE_WRITE);
    const auto plain = ask([](fi_info& hints) { hints.domain_attr->mr_mode = 0; });
    ASSERT_TRUE(plain);
    EXPECT_EQ(plain->caps & (FI_MSG | FI_RMA | FI_ATOMIC | FI_SOURCE_ERR), FI_MSG | FI_RMA | FI_ATOMIC);
    EXPECT_EQ(plain->tx_attr->msg_order & (FI_ORDER_RAW | FI_ORDER_RMA_WAW | FI_ORDER_SAW), 0);
  });
}

TEST(Getinfo, ReturnsTheModelsThatWereAskedFor) {
  alone([] {
    const auto info = ask([](fi_info& hints) {
      hints.domain_attr->threading = FI_THREAD_DOMAIN;
      hints.domain_attr->data_progress = FI_PROGRESS_AUTO;
      hints.domain_attr->av_type = FI_AV_MAP;
      hints.tx_attr->op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
      hints.rx_attr->size = 100000;
      hints.ep_attr->mem_tag_format = 0x00c000007fffffff;
    });
    ASSERT_TRUE(info);
    EXPECT_EQ(info->domain_attr->threading, FI_THREAD_DOMAIN);
    EXPECT_EQ(info->domain_attr->data_progress, FI_PROGRESS_AUTO);
    EXPECT_EQ(info->domain_attr->av_type, FI_AV_MAP);
    EXPECT_EQ(info->tx_attr->op_flags, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    EXPECT_EQ(info->rx_attr->size, 100000);
    EXPECT_EQ(info->ep_attr->mem_tag_format, 0x00c000007fffffff);
    EXPECT_EQ(ask({})->domain_attr->threading, FI_THREAD_SAFE);
  });
}

TEST(Getinfo, ServesTheMemoryModeOfOldCallers) {
  alone([] {
    const Change old_caller = [](fi_info& hints) {
      hints.caps = FI_RMA;
      hints.domain_attr->mr_mode = 0;
    };
    const auto info = ask(old_caller, nullptr, nullptr, 0, FI_VERSION(1, 4));
    ASSERT_TRUE(info);
    EXPECT_EQ(info->domain_attr->mr_mode, 1) << "FI_MR_BASIC";
  });
}

TEST(Getinfo, SaysWhyHintsCannotBeMet) {
  const std::vector<std::pair<const char*, Change>> cases{
      {"caps asks for FI_MULTICAST", [](fi_info& hints) { hints.caps = FI_MSG | FI_MULTICAST; }},
      {"caps asks for FI_TRIGGER", [](fi_info& hints) { hints.caps = FI_MSG | FI_TRIGGER; }},
      {"caps asks for unknown bits", [](fi_info& hints) { hints.caps = FI_MSG | uint64_t{1} << 39; }},
      {"ep_attr->type must be", [](fi_info& hints) { hints.ep_attr->type = FI_EP_DGRAM; }},
      {"FI_SOURCE_ERR needs FI_SOURCE", [](fi_info& hints) { hints.caps = FI_MSG | FI_SOURCE_ERR; }},
      {"msg_order asks for unknown bits",
       [](fi_info& hints) { hints.tx_attr->msg_order = uint64_t{1} << 50; }},
      {"inject_size is 1025, and the limit is 1024",
       [](fi_info& hints) { hints.tx_attr->inject_size = 1025; }},
      {"iov_limit is 5", [](fi_info& hints) { hints.rx_attr->iov_limit = 5; }},
      {"tx_ctx_cnt is 1025", [](fi_info& hints) { hints.ep_attr->tx_ctx_cnt = 1025; }},
      {"addr_format must be", [](fi_info& hints) { hints.addr_format = FI_SOCKADDR_IB; }},
      {"no domain named nowhere", [](fi_info& hints) { hints.domain_attr->name = strdup("nowhere"); }},
      {"no fabric named other", [](fi_info& hints) { hints.fabric_attr->name = strdup("other"); }}};
  alone(
      [&] {
        for (const auto& [reason, change] : cases) {
          EXPECT_FALSE(ask(change)) << reason;
          EXPECT_TRUE(contains(Process::output(), reason)) << reason;
        }
      },
      {.settings = {{"FI_LOG_LEVEL", "info"}, {"FI_LOG_PROV", "pinion"}}});
}

TEST(Getinfo, ResolvesNodeAndService) {
  alone([] {
    const auto server = ask({}, nullptr, "47001", FI_SOURCE);
    ASSERT_TRUE(server);
    EXPECT_EQ(port_of(server->src_addr), "47001");
    EXPECT_EQ(server->dest_addr, nullptr);
    for (const char* node : {"localhost", "127.0.0.1", "fi_sockaddr_in://127.0.0.1:47002"}) {
      const auto client = ask({}, node, contains(node, "://") ? nullptr : "47002");
      ASSERT_TRUE(client) << node;
      EXPECT_EQ(client->addr_format, FI_SOCKADDR_IN);
      EXPECT_EQ(port_of(client->src_addr), "0");
      EXPECT_EQ(port_of(client->dest_addr), "47002");
    }
    EXPECT_FALSE(ask({}, "localhost", "1", FI_NUMERICHOST));
    EXPECT_FALSE(ask({}, "127.0.0.1", "65536"));
    EXPECT_FALSE(ask({}, "192.0.2.77", "1", FI_SOURCE)) << "not an address of this node";
  });
}

TEST(Getinfo, ServesIpv6) {
  const Options ipv6{.hints = [](fi_info& hints) { hints.addr_format = FI_SOCKADDR_IN6; }};
  run_ranks({.options = ipv6}, [](Rank& rank) {
    EXPECT_EQ(rank.name().storage.ss_family, AF_INET6);
    std::array<uint8_t, 3> bytes{};
    if (rank.rank == 0) return rank.send(1, std::array<uint8_t, 3>{6, 6, 6});
    rank.receive(0, bytes);
    EXPECT_EQ(bytes[2], 6);
  });
}

TEST(Getinfo, AnUnreadableSettingIsNamed) {
  alone([] { EXPECT_FALSE(ask({})); },
        {.settings = {{"FI_PINION_PROGRESS", "sideways"}}, .must_warn = {"sideways"}});
}

}  // namespace
}  // namespace pinion::test
