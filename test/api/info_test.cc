// What fi_getinfo(3) promises beyond plain matching: newer libraries, minimums, open instances, new
// addresses and address strings.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "api/objects.h"

namespace {
uint32_t pretended_version = 0;
}

// libfabric and the plugin both call this one.
extern "C" [[gnu::visibility("default")]] uint32_t fi_version() {
  static const auto real = reinterpret_cast<uint32_t (*)()>(dlsym(RTLD_NEXT, "fi_version"));
  return pretended_version != 0 ? pretended_version : real();
}

namespace pinion::test {
namespace {

using Change = std::function<void(fi_info&)>;

// Null if nothing matches.
Owned<fi_info> ask(const Change& change = {}, const char* node = nullptr, const char* service = nullptr,
                   uint64_t flags = 0, uint32_t version = api_version) {
  fi_info* info = nullptr;
  const int result =
      fi_getinfo(version, node, service, flags, make_hints({.caps = FI_MSG, .hints = change}).get(), &info);
  EXPECT_TRUE(result == 0 || result == -FI_ENODATA) << result;
  return Owned<fi_info>(info);
}

std::string text_of(const void* address) {
  Name name{};
  std::memcpy(&name, address, sizeof(sockaddr_in));
  return name.ip() + ":" + name.port();
}

TEST(Info, ALibraryNewerThanThePluginIsServed) {
  alone([] {
    pretended_version = FI_VERSION(2, 7);
    const auto info = ask({}, nullptr, nullptr, 0, fi_version());
    ASSERT_TRUE(info);
    EXPECT_EQ(info->fabric_attr->api_version, FI_VERSION(2, 7));
    for (const int bit : {7, 44, 45, 46, 48}) {
      EXPECT_FALSE(
          ask([bit](fi_info& hints) { hints.caps |= uint64_t{1} << bit; }, nullptr, nullptr, 0, fi_version()))
          << bit;
    }
    EXPECT_FALSE(ask([](fi_info& hints) { std::memset(&hints.domain_attr->threading, 1, sizeof(int)); }));
  });
}

TEST(Info, EverySizeIsAMinimum) {
  alone([] {
    const auto sizes = [](fi_info& info) {
      fi_domain_attr& d = *info.domain_attr;
      fi_ep_attr& e = *info.ep_attr;
      fi_tx_attr& tx = *info.tx_attr;
      fi_rx_attr& rx = *info.rx_attr;
      return std::vector{&d.mr_key_size,
                         &d.cq_data_size,
                         &d.cq_cnt,
                         &d.ep_cnt,
                         &d.tx_ctx_cnt,
                         &d.rx_ctx_cnt,
                         &d.max_ep_tx_ctx,
                         &d.max_ep_rx_ctx,
                         &d.cntr_cnt,
                         &d.mr_iov_limit,
                         &d.max_err_data,
                         &d.mr_cnt,
                         &e.max_msg_size,
                         &e.max_order_raw_size,
                         &e.max_order_war_size,
                         &e.max_order_waw_size,
                         &tx.inject_size,
                         &tx.size,
                         &tx.iov_limit,
                         &tx.rma_iov_limit,
                         &rx.size,
                         &rx.iov_limit,
                         &rx.total_buffered_recv};
    };
    const auto info = ask([&](fi_info& hints) {
      for (size_t* size : sizes(hints)) *size = 1;
    });
    ASSERT_TRUE(info);
    for (const size_t* size : sizes(*info)) EXPECT_GE(*size, 1);
    EXPECT_EQ(info->domain_attr->mr_key_size, 8);
    EXPECT_FALSE(ask([](fi_info& hints) { hints.domain_attr->mr_key_size = 9; }));
  });
}

TEST(Info, TheCapsOfOneContextTakeNothingFromTheOther) {
  alone([] {
    constexpr uint64_t all = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    for (const bool transmit : {true, false}) {
      const auto info = ask([&](fi_info& hints) {
        hints.caps = FI_MSG | FI_RMA;
        if (transmit) hints.tx_attr->caps = FI_MSG | FI_RMA | FI_SEND | FI_WRITE;
        if (!transmit) hints.rx_attr->caps = FI_MSG | FI_RMA | FI_RECV | FI_REMOTE_READ;
      });
      ASSERT_TRUE(info);
      EXPECT_EQ(info->caps & all, all);
      EXPECT_EQ((info->tx_attr->caps | info->rx_attr->caps) & all, all);
    }
  });
}

TEST(Info, NamesTheFirstOpenInstancesOrThoseOfTheHints) {
  alone([] {
    EXPECT_EQ(ask()->fabric_attr->fabric, nullptr);
    std::optional<Domain> first(std::in_place);
    const Domain second;
    const auto expect = [](const Domain& open, const Owned<fi_info>& info) {
      ASSERT_TRUE(info);
      EXPECT_EQ(info->fabric_attr->fabric, open.fabric.get());
      EXPECT_EQ(info->domain_attr->domain, open.domain.get());
    };
    const auto earlier = ask();
    expect(*first, earlier);
    expect(second, ask([&](fi_info& hints) { hints.domain_attr->domain = second.domain.get(); }));
    expect(second, ask([&](fi_info& hints) { hints.fabric_attr->fabric = second.fabric.get(); }));
    first.reset();
    fi_info* again = nullptr;
    must(fi_getinfo(api_version, nullptr, nullptr, 0, earlier.get(), &again));
    expect(second, Owned<fi_info>(again));
  });
}

TEST(Info, FindsAnAddressThatWasAddedSinceTheLastCall) {
  alone([] {
    // Over verbs the machine is the test's own, and the adapter cannot follow into a namespace.
    if (over_verbs() ? if_nametoindex("nic0") == 0
                     : unshare(CLONE_NEWNET) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) {
      GTEST_SKIP() << "it needs a network of its own";
    }
    const char* fresh = "10.77.0.209";
    const int control = socket(AF_INET, SOCK_DGRAM, 0);
    const auto set_flags = [control](const char* name, short flags) {
      ifreq request{};
      std::snprintf(request.ifr_name, IFNAMSIZ, "%s", name);
      request.ifr_flags = flags;
      must(ioctl(control, SIOCSIFFLAGS, &request));
    };
    if (!over_verbs()) set_flags("lo", IFF_UP);
    EXPECT_FALSE(ask({}, fresh, "0", FI_SOURCE));
    const char* label = over_verbs() ? "nic0:9" : "lo:9";
    ifreq request{};
    std::snprintf(request.ifr_name, IFNAMSIZ, "%s", label);
    const sockaddr_in address{.sin_family = AF_INET, .sin_addr = {inet_addr(fresh)}};
    std::memcpy(&request.ifr_addr, &address, sizeof address);
    must(ioctl(control, SIOCSIFADDR, &request));
    // The kernel gives the adapter the address a moment later.
    while (!ask({}, fresh, "0", FI_SOURCE)) relax();
    {
      Endpoint sender({.node = fresh});
      Endpoint receiver({.node = fresh});
      EXPECT_EQ(receiver.name().ip(), fresh);
      Bytes bytes = pattern(8, 1);
      sender.send(sender.insert(receiver.name()), pattern(8, 2));
      receiver.receive(FI_ADDR_UNSPEC, bytes);
      EXPECT_TRUE(holds(bytes, 2));
    }
    set_flags(label, 0);
    EXPECT_FALSE(ask({}, fresh, "0", FI_SOURCE));
  });
}

TEST(Info, AServiceAloneKeepsTheSourceOfTheHints) {
  alone([] {
    const auto own = ask();
    Name source{};
    std::memcpy(&source, own->src_addr, own->src_addrlen);
    if (!over_verbs()) reinterpret_cast<sockaddr_in&>(source).sin_addr.s_addr = inet_addr("127.0.0.5");
    const auto info = ask(
        [&](fi_info& hints) {
          hints.src_addrlen = sizeof(sockaddr_in);
          hints.src_addr = std::memcpy(std::malloc(hints.src_addrlen), &source, hints.src_addrlen);
        },
        nullptr, "4711");
    ASSERT_TRUE(info);
    EXPECT_EQ(text_of(info->src_addr), source.ip() + ":4711");
  });
}

TEST(Info, AnAddressStringMayHaveFieldsAndAQuery) {
  alone([] {
    Endpoint endpoint;
    for (const std::string tail : {"?qos=3", "/7", "/a:1/b?k=v&u=x://y"}) {
      const std::string text = "fi_sockaddr://192.0.2.1:7471" + tail;
      const auto info = ask({}, text.c_str());
      ASSERT_TRUE(info) << text;
      EXPECT_EQ(text_of(info->dest_addr), "192.0.2.1:7471");
      fi_addr_t index = FI_ADDR_NOTAVAIL;
      ASSERT_EQ(fi_av_insertsvc(endpoint.av, text.c_str(), nullptr, &index, 0, nullptr), 1);
      Name stored{};
      size_t length = sizeof stored;
      must(fi_av_lookup(endpoint.av, index, &stored, &length));
      EXPECT_EQ(text_of(&stored), "192.0.2.1:7471");
      must(fi_av_remove(endpoint.av, &index, 1, 0));
    }
  });
}

TEST(Info, SockaddrIpTakesBothFamilies) {
  constexpr uint32_t sockaddr_ip = 17;  // FI_SOCKADDR_IP of libfabric 2.x
  const Options options{.hints = [](fi_info& hints) { hints.addr_format = sockaddr_ip; }};
  run_ranks({.options = options}, [&](Rank& r) {
    EXPECT_EQ(r.info->addr_format, sockaddr_ip);
    EXPECT_EQ(fi_av_insertsvc(r.av, "2001:db8::1", "5", nullptr, 0, nullptr), 1);
    EXPECT_EQ(fi_av_insertsvc(r.av, "192.0.2.1", "5", nullptr, 0, nullptr), 1);
    r.connect_all();
  });
}

TEST(Info, AddressesMayBeStrings) {
  run_processes({}, [](Process& process) {
    Endpoint own({.hints = [](fi_info& hints) { hints.addr_format = FI_ADDR_STR; }});
    EXPECT_EQ(own.info->addr_format, FI_ADDR_STR);
    EXPECT_EQ(own.info->src_addrlen, std::strlen(static_cast<char*>(own.info->src_addr)) + 1);
    std::array<char, 64> name{};
    size_t length = 4;
    EXPECT_EQ(fi_getname(&own.ep->fid, name.data(), &length), -FI_ETOOSMALL);
    EXPECT_STREQ(name.data(), "fi_");
    must(fi_getname(&own.ep->fid, name.data(), &length));
    const auto names = process.exchange(name);
    // One rank passes pointers, as fi_av(3) says, and the other the strings end to end.
    const std::array<const char*, 3> pointers{names[0].data(), names[1].data(), "nonsense"};
    const std::string packed = std::string(pointers[0]) + '\0' + pointers[1];
    EXPECT_EQ(process.rank == 0 ? fi_av_insert(own.av, pointers.data(), 3, nullptr, 0, nullptr)
                                : fi_av_insert(own.av, packed.c_str(), 2, nullptr, 0, nullptr),
              2);
    length = name.size();
    must(fi_av_lookup(own.av, 1, name.data(), &length));
    EXPECT_STREQ(name.data(), pointers[1]);
    Bytes bytes(8);
    own.send(1 - process.rank, pattern(8, process.rank));
    EXPECT_EQ(own.receive(FI_ADDR_UNSPEC, bytes).source, 1 - process.rank);
    EXPECT_TRUE(holds(bytes, 1 - process.rank));
    Process::barrier();
  });
}

TEST(Info, PinionMayTakeTheNameOfAStockProvider) {
  // What Mercury asks of tcp: its protocol, and a domain that is named after the interface.
  const Options options{.hints = [](fi_info& hints) {
    std::free(std::exchange(hints.fabric_attr->prov_name, strdup("tcp")));
    hints.ep_attr->protocol = FI_PROTO_XNET;
    hints.domain_attr->name = strdup(over_verbs() ? "nic0" : "lo");
  }};
  const Job job{.settings = {{"FI_PINION_NAME", "tcp"}, {"FI_PROVIDER", "tcp"}},
                .must_warn = {"tcp is Pinion"}};
  run_ranks({.job = job, .options = options}, [&](Rank& r) {
    EXPECT_STREQ(r.info->fabric_attr->prov_name, "tcp");
    EXPECT_STREQ(r.info->domain_attr->name, over_verbs() ? "nic0" : "lo");
    EXPECT_EQ(r.info->ep_attr->protocol, FI_PROTO_XNET);
    EXPECT_EQ(r.info->next, nullptr) << "the stock provider is hidden";
    r.connect_all();
    const Domain second(options);
    EXPECT_EQ(r.warnings().size(), 1);
  });
}

TEST(Info, ANameThatCannotWorkIsRefused) {
  alone([] { EXPECT_FALSE(ask()); },
        {.settings = {{"FI_PINION_NAME", "verbs;ofi_rxm"}}, .must_warn = {"FI_PINION_NAME"}});
}

}  // namespace
}  // namespace pinion::test
