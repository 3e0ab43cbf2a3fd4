// Measures any libfabric provider on one node, and prints one number for each case.
#include <netinet/in.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sched.h>

#include <deque>
#include <fstream>
#include <random>

#include "test/bench/fabric_endpoint.h"
#include "test/bench/pair_tests.h"

namespace pinion::bench {
namespace {

constexpr const char* usage = R"(usage: fabric_bench PROVIDER TEST SIZE:COUNT...
  crowd        ns for one way of a ping-pong of 8 bytes, to a random one of SIZE waiting receives
  read, write  ns for each delivery-complete RMA of SIZE bytes
  line         ns for one way of a ping-pong over bare cache lines, with no provider
  idle         ns for an empty poll with SIZE connected, idle peers
  connected    resident bytes for each of SIZE peers, after COUNT small round trips with each;
               then those of the RDMA driver's queues, if there are any
  unconnected  resident bytes for each of SIZE inserted addresses
)";

void print(double figure) { std::printf("%.2f\n", figure); }

struct Resident {
  double own_bytes = 0;     // shared pages count in full
  double device_bytes = 0;  // queues that the kernel's RDMA driver has mapped
};

Resident resident() {
  std::ifstream file("/proc/self/smaps");
  Resident sum;
  bool of_device = false;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("Rss:")) {
      (of_device ? sum.device_bytes : sum.own_bytes) += 1024 * std::stod(line.substr(4));
    } else if (line.find('-') < line.find(':')) {
      of_device = line.find("/dev/infiniband/") != std::string::npos;
    }
  }
  if (sum.own_bytes == 0) throw std::runtime_error("cannot read /proc/self/smaps");
  return sum;
}

// Tagged messages to one peer, injected where the provider allows it, as MPIs do.
struct Messenger {
  void send(const void* data, size_t bytes, uint64_t tag) {
    if (bytes <= inject_bytes) {
      endpoint.post([&] { return fi_tinject(endpoint.ep, data, bytes, peer, tag); });
      return;
    }
    endpoint.post([&] { return fi_tsend(endpoint.ep, data, bytes, nullptr, peer, tag, this); });
    ++posted;
  }
  void receive(void* data, size_t bytes, uint64_t tag) {
    endpoint.post([&] { return fi_trecv(endpoint.ep, data, bytes, nullptr, FI_ADDR_UNSPEC, tag, 0, this); });
    ++posted;
  }
  void wait(uint64_t still_open) { endpoint.wait_for(posted - std::min(posted, still_open)); }
  void poll() { endpoint.poll(); }

  FabricEndpoint& endpoint;
  fi_addr_t peer;
  size_t inject_bytes = endpoint.info->tx_attr->inject_size;
  uint64_t posted = endpoint.completed;
};

// Both sides draw the same tags. Each replaces the receive that was taken while its own message travels.
double crowd(Side<Messenger>& side, Case c) {
  Messenger& messenger = side.transport;
  const auto& buffers = side.buffers(8);
  for (size_t tag = 0; tag < c.size; ++tag) messenger.receive(buffers.in.data(), 8, tag);
  std::minstd_rand random(1);
  const double round_ns = time_rounds(c.count, [&](size_t rounds) {
    for (size_t i = 0; i < rounds; ++i) {
      const uint64_t tag = random() % c.size;
      if (!side.leads) messenger.wait(c.size - 1);
      messenger.send(buffers.out.data(), 8, tag);
      messenger.receive(buffers.in.data(), 8, tag);
      if (side.leads) messenger.wait(c.size);
    }
  });
  for (size_t tag = 0; tag < c.size; ++tag) messenger.send(buffers.out.data(), 8, tag);
  messenger.wait(0);
  buffers.in.expect(8, 1);
  return round_ns / 2;
}

template <bool Writes>
double rma(Side<Messenger>& side, Case c) {
  FabricEndpoint& endpoint = side.transport.endpoint;
  const fi_addr_t peer = side.transport.peer;
  const Buffer buffer(c.size, side.leads == Writes ? 1 : 0);
  fid_mr* region = endpoint.register_memory(buffer.data(), c.size);
  const bool by_address = (endpoint.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  const uint64_t address = side.other.swap(by_address ? reinterpret_cast<uintptr_t>(buffer.data()) : 0);
  const uint64_t key = side.other.swap(fi_mr_key(region));
  const auto transfer = [&] {
    void* local = fi_mr_desc(region);
    return Writes ? fi_write(endpoint.ep, buffer.data(), c.size, local, peer, address, key, region)
                  : fi_read(endpoint.ep, buffer.data(), c.size, local, peer, address, key, region);
  };
  const double each_ns = time_rounds(c.count, [&](size_t rounds) {
    for (size_t i = 0; i < rounds && side.leads; ++i) {
      const uint64_t before = endpoint.completed;
      endpoint.post(transfer);
      endpoint.wait_for(before + 1);
    }
  });
  side.finish();
  buffer.expect(c.size, 1);
  check(fi_close(&region->fid), "fi_close");
  return each_ns;
}

void run_bare_lines(Case c) {
  BareLines lines;
  const auto play = [&](bool leads) {
    pin_to_cpu(leads ? 0 : 1);
    return lines.one_way_ns(leads, c.count);
  };
  Process follower([&](const SideChannel& /*leader*/) { play(false); });
  print(play(true));
  follower.wait();
}

void wait_yielding(Messenger& messenger) {
  while (messenger.endpoint.completed < messenger.posted) {
    messenger.endpoint.poll();
    sched_yield();
  }
}

// Enough small messages in each direction to touch all the memory that a connection has.
void exchange_burst(FabricEndpoint& endpoint, fi_addr_t peer, size_t count) {
  Messenger messenger{endpoint, peer};
  uint64_t in = 0;
  for (size_t i = 0; i < count; ++i) {
    messenger.receive(&in, sizeof in, 0);
    messenger.send(&i, sizeof i, 0);
    wait_yielding(messenger);
  }
}

// The first peer is left out of the figure, as it also pays for what the endpoint needs only once.
void run_with_peers(const std::string& provider, bool idle, Case c) {
  const size_t round_trips = idle ? 100 : c.count;
  std::deque<Process> peers;
  for (size_t i = 0; i < c.size + (idle ? 0 : 1); ++i) {
    peers.emplace_back([&](const SideChannel& hub) {
      hub.swap(true);
      FabricEndpoint endpoint(provider, FI_TAGGED);
      exchange_burst(endpoint, endpoint.meet(hub), round_trips);
      hub.swap(true);
    });
  }
  FabricEndpoint endpoint(provider, FI_TAGGED);
  Resident before;
  for (Process& peer : peers) {
    peer.swap(true);
    exchange_burst(endpoint, endpoint.meet(peer), round_trips);
    if (&peer == &peers.front()) before = resident();
  }
  const auto poll = [&](size_t rounds) {
    for (size_t i = 0; i < rounds; ++i) endpoint.poll();
  };
  if (idle) {
    for (double waited_ns = 0; waited_ns < 6e8;) waited_ns += elapsed_ns([&] { poll(1000); });
    print(time_rounds(c.count, poll));
  } else {
    const Resident after = resident();
    print((after.own_bytes - before.own_bytes) / static_cast<double>(c.size));
    if (after.device_bytes != 0)
      print((after.device_bytes - before.device_bytes) / static_cast<double>(c.size));
  }
  for (Process& peer : peers) peer.swap(true);
  for (Process& peer : peers) peer.wait();
}

// Loopback addresses, to which nothing is sent.
void run_unconnected(const std::string& provider, Case c) {
  FabricEndpoint endpoint(provider, FI_TAGGED);
  if (endpoint.info->addr_format != FI_SOCKADDR_IN) throw std::runtime_error("IPv4 addresses are needed");
  const double before = resident().own_bytes;
  for (size_t i = 0; i < c.size; ++i) {
    const sockaddr_in address{AF_INET, htons(1 + (i % 65535)), {htonl(INADDR_LOOPBACK + (i / 65535))}};
    check(fi_av_insert(endpoint.av, &address, 1, nullptr, 0, nullptr) - 1, "fi_av_insert");
  }
  print((resident().own_bytes - before) / static_cast<double>(c.size));
}

void run(const std::string& provider, const std::string& test, const std::vector<Case>& cases) {
  auto tests = pair_tests<Messenger>();
  tests.insert({{"crowd", crowd}, {"read", rma<false>}, {"write", rma<true>}});
  if (tests.contains(test)) {
    const bool uses_rma = test == "read" || test == "write";
    const auto open = [&](const SideChannel& other, auto use) {
      FabricEndpoint endpoint(provider, uses_rma ? FI_RMA : FI_TAGGED, uses_rma ? FI_DELIVERY_COMPLETE : 0);
      use(Messenger{endpoint, endpoint.meet(other)});
    };
    run_pair<Messenger>(open, tests.at(test), cases);
  } else if (cases.size() == 1 && (test == "idle" || test == "connected")) {
    run_with_peers(provider, test == "idle", cases[0]);
  } else if (cases.size() == 1 && test == "line") {
    run_bare_lines(cases[0]);
  } else if (cases.size() == 1 && test == "unconnected") {
    run_unconnected(provider, cases[0]);
  } else {
    throw std::invalid_argument("no such test, or too many cases for it");
  }
}

}  // namespace
}  // namespace pinion::bench

int main(int argc, char** argv) {
  using namespace pinion::bench;
  return run_benchmark(usage, [&] {
    if (argc < 3) throw std::invalid_argument("a provider and a test are needed");
    run(argv[1], argv[2], parse_cases(argv + 3));
  });
}
