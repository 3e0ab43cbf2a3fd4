// Measures any libfabric provider on one node, and prints one number for each case.
#include <netinet/in.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "test/bench/fabric_endpoint.h"

namespace pinion::bench {
namespace {

constexpr const char* usage = R"(usage: fabric_bench PROVIDER TEST SIZE:COUNT...
  latency      ns for one way of a tagged ping-pong of SIZE bytes
  crowd        the same for 8 bytes, to a random one of SIZE waiting receives
  stream       ns for each tagged message of SIZE bytes in a one-way stream
  read, write  ns for each delivery-complete RMA of SIZE bytes
  line         ns for one way of a ping-pong over SIZE bare cache lines, with no provider
  idle         ns for an empty poll with SIZE connected, idle peers
  connected    resident bytes for each of SIZE peers, after COUNT small round trips with each;
               then those of the RDMA driver's queues, if there are any
  unconnected  resident bytes for each of SIZE inserted addresses
)";

struct Case {
  size_t size, count;
};

void print(double figure) { std::printf("%.2f\n", figure); }

double elapsed_ns(auto work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

// The mean for each of `count` rounds, after a tenth as many to warm up.
double time_rounds(size_t count, auto run_rounds) {
  run_rounds((count / 10) + 2);
  return elapsed_ns([&] { run_rounds(count); }) / static_cast<double>(count);
}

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

// Page-aligned and touched, as in ucx_perftest.
class Buffer {
 public:
  Buffer(size_t bytes, char fill) : data_(static_cast<char*>(aligned_alloc(4096, (bytes | 4095) + 1)), free) {
    if (!data_) throw std::bad_alloc();
    std::memset(data_.get(), fill, bytes);
  }
  [[nodiscard]] char* data() const { return data_.get(); }
  void expect(size_t bytes, char fill) const {
    if (static_cast<size_t>(std::count(data(), data() + bytes, fill)) != bytes) {
      throw std::runtime_error("wrong data arrived");
    }
  }

 private:
  std::unique_ptr<char, void (*)(void*)> data_;
};

// Tagged messages to one peer, injected where the provider allows it, as MPIs do.
struct Messenger {
  void send(size_t bytes, uint64_t tag = 0) {
    if (bytes <= endpoint.info->tx_attr->inject_size) {
      endpoint.post([&] { return fi_tinject(endpoint.ep, out.data(), bytes, peer, tag); });
      return;
    }
    endpoint.post([&] { return fi_tsend(endpoint.ep, out.data(), bytes, nullptr, peer, tag, this); });
    ++posted;
  }
  void receive(size_t bytes, uint64_t tag = 0) {
    endpoint.post(
        [&] { return fi_trecv(endpoint.ep, in.data(), bytes, nullptr, FI_ADDR_UNSPEC, tag, 0, this); });
    ++posted;
  }
  void wait(uint64_t still_open = 0) { endpoint.wait_for(posted - std::min(posted, still_open)); }

  FabricEndpoint& endpoint;
  fi_addr_t peer;
  size_t capacity;
  Buffer out{capacity, 1};
  Buffer in{capacity, 0};
  uint64_t posted = endpoint.completed;
};

// One of the two processes of a test. The figures are the leader's.
struct Side {
  FabricEndpoint& endpoint;
  const SideChannel& other;
  fi_addr_t peer;
  bool leads;

  // Keeps making progress until the leader has finished.
  void finish() const {
    while (!leads && !other.has_input()) {
      for (int i = 0; i < 10'000; ++i) endpoint.poll();
    }
    other.swap(true);
  }
};

double latency(const Side& side, Case c) {
  Messenger messenger{side.endpoint, side.peer, c.size};
  const double round_ns = time_rounds(c.count, [&](size_t rounds) {
    for (size_t i = 0; i < rounds; ++i) {
      if (side.leads) messenger.send(c.size);
      messenger.receive(c.size);
      messenger.wait();
      if (!side.leads) messenger.send(c.size);
    }
    messenger.wait();
  });
  messenger.in.expect(c.size, 1);
  return round_ns / 2;
}

// Both sides draw the same tags. Each replaces the receive that was taken while its own message travels.
double crowd(const Side& side, Case c) {
  Messenger messenger{side.endpoint, side.peer, 8};
  for (size_t tag = 0; tag < c.size; ++tag) messenger.receive(8, tag);
  std::minstd_rand random(1);
  const double round_ns = time_rounds(c.count, [&](size_t rounds) {
    for (size_t i = 0; i < rounds; ++i) {
      const uint64_t tag = random() % c.size;
      if (side.leads) messenger.send(8, tag);
      if (side.leads) messenger.receive(8, tag);
      messenger.wait(side.leads ? c.size : c.size - 1);
      if (!side.leads) messenger.send(8, tag);
      if (!side.leads) messenger.receive(8, tag);
    }
  });
  for (size_t tag = 0; tag < c.size; ++tag) messenger.send(8, tag);
  messenger.wait();
  messenger.in.expect(8, 1);
  return round_ns / 2;
}

double stream(const Side& side, Case c) {
  constexpr size_t window = 128;
  Messenger messenger{side.endpoint, side.peer, c.size};
  const double each_ns = time_rounds(c.count, [&](size_t messages) {
    for (size_t i = 0; i < messages; ++i) {
      side.leads ? messenger.send(c.size) : messenger.receive(c.size);
      messenger.wait(window);
    }
    messenger.wait();
    side.leads ? messenger.receive(0, 1) : messenger.send(0, 1);
    messenger.wait();
  });
  if (!side.leads) messenger.in.expect(c.size, 1);
  return each_ns;
}

template <bool Writes>
double rma(const Side& side, Case c) {
  FabricEndpoint& endpoint = side.endpoint;
  const Buffer buffer(c.size, side.leads == Writes ? 1 : 0);
  fid_mr* region = endpoint.register_memory(buffer.data(), c.size);
  const bool by_address = (endpoint.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  const uint64_t address = side.other.swap(by_address ? reinterpret_cast<uintptr_t>(buffer.data()) : 0);
  const uint64_t key = side.other.swap(fi_mr_key(region));
  const auto transfer = [&] {
    void* local = fi_mr_desc(region);
    return Writes ? fi_write(endpoint.ep, buffer.data(), c.size, local, side.peer, address, key, region)
                  : fi_read(endpoint.ep, buffer.data(), c.size, local, side.peer, address, key, region);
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

void run_pair(const std::string& provider, double (*test)(const Side&, Case),
              const std::vector<Case>& cases) {
  const bool uses_rma = test == rma<true> || test == rma<false>;
  const auto run = [&](const SideChannel& other, bool leads) {
    pin_to_cpu(leads ? 0 : 1);
    FabricEndpoint endpoint(provider, uses_rma ? FI_RMA : FI_TAGGED, uses_rma ? FI_DELIVERY_COMPLETE : 0);
    const Side side{endpoint, other, endpoint.meet(other), leads};
    for (const Case& c : cases) {
      const double figure = test(side, c);
      if (leads) print(figure);
      side.finish();
    }
  };
  Process follower([&](const SideChannel& leader) { run(leader, false); });
  run(follower, true);
  follower.wait();
}

// The floor under any shared-memory ring. It also shows when a hypervisor has moved the two CPUs.
void run_bare_lines(Case c) {
  struct alignas(64) Line {
    std::atomic<uint64_t> turn;
  };
  void* shared =
      mmap(nullptr, c.size * sizeof(Line), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  check(shared == MAP_FAILED ? -errno : 0, "mmap");
  const auto play = [&, lines = static_cast<Line*>(shared)](unsigned side) {
    pin_to_cpu(static_cast<int>(side));
    uint64_t turn = 0;
    return time_rounds(c.count, [&](size_t rounds) {
      for (size_t at = 0; rounds-- > 0; at = at + 1 == c.size ? 0 : at + 1) {
        if (++turn % 2 == side) lines[at].turn.store(turn, std::memory_order_release);
        while (lines[at].turn.load(std::memory_order_acquire) < turn) {
        }
      }
    });
  };
  Process follower([&](const SideChannel& /*leader*/) { play(1); });
  print(play(0));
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
  Messenger messenger{endpoint, peer, 8};
  for (size_t i = 0; i < count; ++i) {
    messenger.receive(8);
    messenger.send(8);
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

bool run(const std::string& provider, const std::string& test, const std::vector<Case>& cases) {
  const std::map<std::string, double (*)(const Side&, Case)> pair_tests{
      {"latency", latency}, {"crowd", crowd}, {"stream", stream}, {"read", rma<false>}, {"write", rma<true>}};
  if (pair_tests.contains(test)) {
    run_pair(provider, pair_tests.at(test), cases);
  } else if (cases.size() == 1 && (test == "idle" || test == "connected")) {
    run_with_peers(provider, test == "idle", cases[0]);
  } else if (cases.size() == 1 && test == "line") {
    run_bare_lines(cases[0]);
  } else if (cases.size() == 1 && test == "unconnected") {
    run_unconnected(provider, cases[0]);
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace pinion::bench

int main(int argc, char** argv) {
  using namespace pinion::bench;
  std::vector<Case> cases;
  for (int i = 3; i < argc; ++i) {
    Case c{};
    if (std::sscanf(argv[i], "%zu:%zu", &c.size, &c.count) == 2 && c.size > 0 && c.count > 0)
      cases.push_back(c);
  }
  try {
    if (argc > 3 && cases.size() == static_cast<size_t>(argc - 3) && run(argv[1], argv[2], cases)) return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fabric_bench: %s\n", error.what());
    return 1;
  }
  std::fputs(usage, stderr);
  return 2;
}
