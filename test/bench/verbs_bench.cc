// The measurements of the verbs link that fabric_bench does not have. verbs.py runs it in the VM.
#include <rdma/fi_cm.h>
#include <rdma/fi_ext_pinion.h>
#include <rdma/fi_tagged.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <valgrind/callgrind.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <stdexcept>
#include <vector>

#include "test/bench/fabric_endpoint.h"

namespace pinion::bench {
namespace {

constexpr const char* usage = R"(usage: verbs_bench PROVIDER TEST
  first         ns from opening two endpoints until a message has gone there and back
  fresh         ns for each message of 16 MiB between buffers that were never used, three times
  requests      work requests for each 8-byte message, then completions for each 64 (Pinion only)
  instructions  run under callgrind: counts while it sends and receives, and prints how many messages
  rendezvous    the same for 64 KiB
)";

using Clock = std::chrono::steady_clock;

void print_since(Clock::time_point start) {
  std::printf("%.0f\n", std::chrono::duration<double, std::nano>(Clock::now() - start).count());
}

struct Side {
  Side(const std::string& provider, const SideChannel& other, uint64_t send_flags = 0)
      : endpoint(provider, FI_TAGGED, send_flags), peer(endpoint.meet(other)) {}

  void send(const void* data, size_t bytes) {
    endpoint.post([&] { return fi_tsend(endpoint.ep, data, bytes, nullptr, peer, 0, this); });
    ++posted;
  }
  void receive(void* data, size_t bytes) {
    endpoint.post([&] { return fi_trecv(endpoint.ep, data, bytes, nullptr, FI_ADDR_UNSPEC, 0, 0, this); });
    ++posted;
  }
  void transfer(bool sends, void* data, size_t bytes) { sends ? send(data, bytes) : receive(data, bytes); }
  void wait() { endpoint.wait_for(posted); }
  // A message there, and a word back.
  void round_trip(bool leads, void* data, size_t bytes) {
    transfer(leads, data, bytes);
    wait();
    transfer(!leads, &word, sizeof word);
    wait();
  }
  void part(const SideChannel& other, bool leads) {
    while (!leads && !other.has_input()) endpoint.poll();
    other.swap(true);
  }

  FabricEndpoint endpoint;
  fi_addr_t peer;
  uint64_t posted = 0;
  uint64_t word = 0;
};

void first(const std::string& provider, const SideChannel& other, bool leads) {
  // Loading libfabric's providers costs the same whichever is chosen.
  fi_info* all = nullptr;
  check(fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr, &all), "fi_getinfo");
  fi_freeinfo(all);
  other.swap(true);
  const auto start = Clock::now();
  Side side(provider, other);
  side.round_trip(leads, &side.word, sizeof side.word);
  if (leads) print_since(start);
  side.part(other, leads);
}

void fresh(const std::string& provider, const SideChannel& other, bool leads) {
  constexpr size_t bytes = size_t{16} << 20;
  Side side(provider, other);
  side.round_trip(leads, &side.word, sizeof side.word);
  for (char fill = 1; fill <= 3; ++fill) {
    // Never unmapped, so that no address comes twice.
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(pages == MAP_FAILED ? -errno : 0, "mmap");
    auto* data = static_cast<char*>(std::memset(pages, leads ? fill : 0, bytes));
    other.swap(true);
    const auto start = Clock::now();
    side.round_trip(leads, data, bytes);
    if (leads) print_since(start);
    if (data[0] != fill || std::memcmp(data, data + 1, bytes - 1) != 0)
      throw std::runtime_error("wrong data arrived");
  }
  side.part(other, leads);
}

fi_pinion_link_stats stats_of(const FabricEndpoint& endpoint) {
  fi_pinion_ops* ops = nullptr;
  check(fi_open_ops(&endpoint.ep->fid, FI_PINION_OPS, 0, reinterpret_cast<void**>(&ops), nullptr),
        "fi_open_ops");
  fi_pinion_link_stats stats{};
  check(ops->link_stats(endpoint.ep, FI_PINION_LINK_VERBS, &stats, sizeof stats), "link_stats");
  return stats;
}

void requests(const std::string& provider, const SideChannel& other, bool leads) {
  constexpr int window = 64;
  constexpr int windows = 100;
  Side side(provider, other);
  const auto stream = [&] {
    for (int round = 0; round < windows; ++round) {
      for (int i = 0; i < window; ++i) side.transfer(leads, &side.word, sizeof side.word);
      side.transfer(!leads, nullptr, 0);
      side.wait();
    }
  };
  stream();
  const fi_pinion_link_stats before = stats_of(side.endpoint);
  stream();
  const fi_pinion_link_stats after = stats_of(side.endpoint);
  if (leads) {
    std::printf("%.2f\n%.2f\n",
                static_cast<double>(after.work_requests - before.work_requests) / (window * windows),
                static_cast<double>(after.work_completions - before.work_completions) / windows);
  }
  side.part(other, leads);
}

fi_addr_t introduce(const FabricEndpoint& endpoint, const FabricEndpoint& to) {
  sockaddr_storage name{};
  size_t bytes = sizeof name;
  check(fi_getname(&endpoint.ep->fid, &name, &bytes), "fi_getname");
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  check(fi_av_insert(to.av, &name, 1, &peer, 0, nullptr) - 1, "fi_av_insert");
  return peer;
}

// One process holds both ends and leaves the device time to deliver, so that few counted polls are empty.
// Each side polls once in each step of the protocol.
void instructions(const std::string& provider, size_t bytes) {
  constexpr int warm_up = 64;
  constexpr int most_steps = 8;
  const int messages = bytes <= 8 ? 512 : 64;
  FabricEndpoint left(provider, FI_TAGGED);
  FabricEndpoint right(provider, FI_TAGGED);
  const std::array<FabricEndpoint*, 2> ends{&left, &right};
  const std::array<fi_addr_t, 2> peers{introduce(right, left), introduce(left, right)};
  const bool injects = bytes <= left.info->tx_attr->inject_size;
  std::vector<char> out(bytes);
  std::vector<char> in(bytes);
  const auto counted = [](auto work) {
    CALLGRIND_TOGGLE_COLLECT;
    work();
    CALLGRIND_TOGGLE_COLLECT;
  };
  for (int i = 0; i < warm_up + messages; ++i) {
    FabricEndpoint& from = *ends.at(i % 2);
    FabricEndpoint& to = *ends.at(1 - (i % 2));
    const uint64_t received = to.completed + 1;
    const uint64_t sent = from.completed + (injects ? 0 : 1);
    const auto send = [&, peer = peers.at(i % 2)] {
      const ssize_t result = injects ? fi_tinject(from.ep, out.data(), bytes, peer, 0)
                                     : fi_tsend(from.ep, out.data(), bytes, nullptr, peer, 0, &out);
      if (result == -FI_EAGAIN) to.poll();
      return result;
    };
    if (i == warm_up) CALLGRIND_ZERO_STATS;
    counted([&] {
      to.post([&] { return fi_trecv(to.ep, in.data(), bytes, nullptr, FI_ADDR_UNSPEC, 0, 0, &in); });
      from.post(send);
    });
    int steps = 0;
    for (; to.completed < received || from.completed < sent; ++steps) {
      usleep(injects ? 500 : 10'000);
      counted([&] { (to.completed < received ? to : from).poll(); });
      // The other side may have something to do, though it is not its turn.
      if (steps >= most_steps) (to.completed < received ? from : to).poll();
    }
    if (i >= warm_up && steps > (injects ? 1 : most_steps)) std::puts("late");
  }
  std::printf("%d\n", messages);
}

bool run(const std::string& provider, const std::string& name) {
  const std::map<std::string, void (*)(const std::string&, const SideChannel&, bool)> tests{
      {"first", first}, {"fresh", fresh}, {"requests", requests}};
  if (name == "instructions" || name == "rendezvous") {
    instructions(provider, name == "rendezvous" ? 64 << 10 : 8);
    return true;
  }
  if (!tests.contains(name)) return false;
  const auto play = [&](const SideChannel& other, bool leads) {
    pin_to_cpu(leads ? 0 : 1);
    tests.at(name)(provider, other, leads);
  };
  Process follower([&](const SideChannel& leader) { play(leader, false); });
  play(follower, true);
  follower.wait();
  return true;
}

}  // namespace
}  // namespace pinion::bench

int main(int argc, char** argv) {
  try {
    if (argc == 3 && pinion::bench::run(argv[1], argv[2])) return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "verbs_bench: %s\n", error.what());
    return 1;
  }
  std::fputs(pinion::bench::usage, stderr);
  return 2;
}
