// Measures, for any libfabric provider on one node, what a process that computes costs its peer, and whether
// threads get in each other's way. Nothing is pinned, so that helper threads can use a free core.
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <stdexcept>
#include <thread>
#include <vector>

#include "test/bench/fabric_endpoint.h"

namespace pinion::bench {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int samples = 41;

double elapsed_us(auto work) {
  const auto start = Clock::now();
  work();
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

double thread_cpu_us() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) * 1e6 + static_cast<double>(time.tv_nsec) / 1e3;
}

// Counts the thread's own time, so a helper that takes its core makes it last longer.
void compute(double cpu_us) {
  for (const double end_us = thread_cpu_us() + cpu_us; thread_cpu_us() < end_us;) {
    for (volatile int step = 0; step < 1000;) step = step + 1;
  }
}

// It sleeps between polls, which leaves its core free.
void wait_lightly(FabricEndpoint& endpoint, uint64_t total) {
  for (endpoint.poll(); endpoint.completed < total; endpoint.poll()) {
    for (int i = 0; i < 32; ++i) endpoint.poll();
    if (endpoint.completed < total) std::this_thread::sleep_for(10us);
  }
}

// Each access comes after a pause in which any helper has gone back to sleep. The target computes for 200 ms
// at most before it polls.
void busy_target(const std::string& provider, const SideChannel& other, bool leads) {
  FabricEndpoint endpoint(provider, FI_RMA | FI_ATOMIC, FI_DELIVERY_COMPLETE);
  const fi_addr_t peer = endpoint.meet(other);
  uint64_t word = 1;
  fid_mr* region = endpoint.register_memory(&word, sizeof word);
  const bool by_address = (endpoint.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  const uint64_t address = other.swap(by_address ? reinterpret_cast<uintptr_t>(&word) : 0);
  const uint64_t key = other.swap(fi_mr_key(region));
  void* local = fi_mr_desc(region);
  const auto measure = [&](const char* name, auto access) {
    std::vector<double> times;
    for (int sample = 0; sample < samples; ++sample) {
      std::this_thread::sleep_for(30ms);
      times.push_back(elapsed_us([&] {
        const uint64_t before = endpoint.completed;
        endpoint.post(access);
        wait_lightly(endpoint, before + 1);
      }));
    }
    std::printf("8-byte %s to a computing process: %.0f us\n", name, median(times));
  };
  if (leads) {
    measure("write", [&] { return fi_write(endpoint.ep, &word, 8, local, peer, address, key, region); });
    measure("read", [&] { return fi_read(endpoint.ep, &word, 8, local, peer, address, key, region); });
    measure("atomic", [&] {
      return fi_atomic(endpoint.ep, &word, 1, local, peer, address, key, FI_UINT64, FI_SUM, region);
    });
  }
  while (!leads && !other.has_input()) {
    compute(200'000);
    endpoint.poll();
  }
  other.swap(true);
  check(fi_close(&region->fid), "fi_close");
}

// The share of the transfer's time that computing hides, from the times of each alone and of both together.
void overlap(const std::string& provider, const SideChannel& other, bool leads) {
  FabricEndpoint endpoint(provider, FI_TAGGED);
  const fi_addr_t peer = endpoint.meet(other);
  std::vector<char> buffer(16 << 20, leads ? 0 : 1);
  const auto transfer = [&](double computing_us) {
    other.swap(true);
    return elapsed_us([&] {
      const uint64_t before = endpoint.completed;
      endpoint.post([&] {
        return leads ? fi_trecv(endpoint.ep, buffer.data(), buffer.size(), nullptr, peer, 0, 0, &buffer)
                     : fi_tsend(endpoint.ep, buffer.data(), buffer.size(), nullptr, peer, 0, &buffer);
      });
      if (leads) compute(computing_us);
      leads ? endpoint.wait_for(before + 1) : wait_lightly(endpoint, before + 1);
    });
  };
  const auto median_of = [](auto measure) {
    std::vector<double> times(samples);
    std::ranges::generate(times, measure);
    return median(times);
  };
  const double alone_us = median_of([&] { return transfer(0); });
  const double computing_us = 3 * alone_us;
  const double both_us = median_of([&] { return transfer(computing_us); });
  other.swap(true);
  if (!leads) return;
  if (std::ranges::count(buffer, 1) != std::ssize(buffer)) throw std::runtime_error("wrong data arrived");
  std::printf("16 MiB receive: %.0f us alone, of which computing hides %.0f%%\n", alone_us,
              100 * (alone_us + computing_us - both_us) / alone_us);
}

void run_pair(const std::string& provider, void (*test)(const std::string&, const SideChannel&, bool)) {
  std::fflush(stdout);
  Process follower([&](const SideChannel& leader) { test(provider, leader, false); });
  test(provider, follower, true);
  follower.wait();
}

// Each thread sends 8-byte messages to its own endpoint.
double two_threads_us(const std::string& provider, bool share_domain) {
  FabricEndpoint first(provider, FI_TAGGED, 0, FI_THREAD_COMPLETION);
  FabricEndpoint second(provider, FI_TAGGED, 0, FI_THREAD_COMPLETION, share_domain ? &first : nullptr);
  const auto work = [](FabricEndpoint* endpoint, int cpu) {
    pin_to_cpu(cpu);
    const fi_addr_t self = endpoint->meet_itself();
    uint64_t word = 0;
    for (uint64_t sent = 1; sent <= 300'000; ++sent) {
      endpoint->post([&] { return fi_trecv(endpoint->ep, &word, 8, nullptr, FI_ADDR_UNSPEC, 0, 0, &word); });
      endpoint->post([&] { return fi_tinject(endpoint->ep, &sent, 8, self, 0); });
      endpoint->wait_for(sent);
    }
  };
  return elapsed_us([&] {
    const std::jthread one(work, &first, 0);
    const std::jthread two(work, &second, 1);
  });
}

void threads(const std::string& provider) {
  std::vector<double> ratios(samples);
  std::ranges::generate(ratios,
                        [&] { return two_threads_us(provider, false) / two_threads_us(provider, true); });
  std::printf("two threads in one domain: %.2f of their rate in two\n", median(ratios));
}

void idle(const std::string& provider) {
  const FabricEndpoint endpoint(provider, FI_TAGGED);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(3s);
  std::printf("idle process: %.3f%% of a core\n",
              100.0 * static_cast<double>(std::clock() - before) / (3.0 * CLOCKS_PER_SEC));
}

}  // namespace
}  // namespace pinion::bench

int main(int argc, char** argv) {
  using namespace pinion::bench;
  if (argc != 2) {
    std::fputs("usage: progress_bench PROVIDER\n", stderr);
    return 2;
  }
  try {
    run_pair(argv[1], busy_target);
    run_pair(argv[1], overlap);
    threads(argv[1]);
    idle(argv[1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "progress_bench: %s\n", error.what());
    return 1;
  }
  return 0;
}
