// The loops that time tagged messages between two processes. Every transport runs the same ones. A transport
// has send(data, bytes, tag), receive(data, bytes, tag), wait(still_open) and poll().
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "test/bench/process.h"

namespace pinion::bench {

inline constexpr const char* pair_usage =
    R"(  latency      ns for one way of a tagged ping-pong of SIZE bytes
  used         the same, with each buffer written before it is sent and read after it has come
  window       ns for each tagged message of SIZE bytes, with an answer after every 64
  stream       the same with no answers, so that the sender runs as far ahead as it may
With - in place of the cases, they are read from standard input, and each figure is followed by the time of a
bare cache line before and after it. BENCH_DENY_ATTACH=1 makes cross-memory attach fail with EPERM.
)";

struct Case {
  size_t size, count;
};

inline std::optional<Case> parse_case(const char* text) {
  Case c{};
  return std::sscanf(text, "%zu:%zu", &c.size, &c.count) == 2 && c.size > 0 && c.count > 0 ? std::optional(c)
                                                                                           : std::nullopt;
}

// Empty if they are to come from standard input. Throws invalid_argument.
inline std::vector<Case> parse_cases(char** words) {
  std::vector<Case> cases;
  if (words[0] != nullptr && words[0] == std::string("-") && words[1] == nullptr) return cases;
  for (; *words != nullptr && parse_case(*words); ++words) cases.push_back(*parse_case(*words));
  if (*words != nullptr || cases.empty()) throw std::invalid_argument("a case is SIZE:COUNT");
  return cases;
}

double elapsed_ns(auto work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

// The mean for each of `count` rounds, after a quarter as many to warm up.
double time_rounds(size_t count, auto run_rounds) {
  run_rounds((count / 4) + 2);
  return elapsed_ns([&] { run_rounds(count); }) / static_cast<double>(count);
}

// Page-aligned and touched.
class Buffer {
 public:
  Buffer(size_t bytes, char fill) : data_(static_cast<char*>(aligned_alloc(4096, (bytes | 4095) + 1)), free) {
    if (!data_) throw std::bad_alloc();
    std::memset(data_.get(), fill, bytes);
  }
  [[nodiscard]] char* data() const { return data_.get(); }
  // It reads a word of each cache line, which is what moves the line.
  void expect(size_t bytes, char fill) const {
    bool right = bytes == 0 || data()[bytes - 1] == fill;
    for (size_t at = 0; at < bytes; at += 64) right &= data()[at] == fill;
    if (!right) throw std::runtime_error("wrong data arrived");
  }

 private:
  std::unique_ptr<char, void (*)(void*)> data_;
};

// The floor under any shared-memory ring. It also shows where a hypervisor has put the two CPUs. Make it
// before the fork.
class BareLines {
 public:
  BareLines()
      : lines_(static_cast<Line*>(mmap(nullptr, line_count * sizeof(Line), PROT_READ | PROT_WRITE,
                                       MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
    check(lines_ == MAP_FAILED ? -errno : 0, "mmap");
  }

  // Both processes call it at once.
  double one_way_ns(bool leads, size_t count = 1024) {
    return time_rounds(count, [&](size_t rounds) {
      while (rounds-- > 0) {
        std::atomic<uint64_t>& line = lines_[++turn_ % line_count].turn;
        if ((turn_ % 2 == 0) == leads) line.store(turn_, std::memory_order_release);
        while (line.load(std::memory_order_acquire) < turn_) {
        }
      }
    });
  }

 private:
  static constexpr size_t line_count = 128;
  struct alignas(64) Line {
    std::atomic<uint64_t> turn;
  };

  Line* lines_;
  uint64_t turn_ = 0;
};

// One of the two processes of a test. The figures are the leader's.
template <class Transport>
struct Side {
  struct Buffers {
    explicit Buffers(size_t bytes) : out(bytes, 1), in(bytes, 0) {}
    Buffer out, in;
  };
  // They last, as a program's do.
  Buffers& buffers(size_t bytes) { return by_size.try_emplace(bytes, bytes).first->second; }

  // Keeps making progress until the leader has finished.
  void finish() {
    while (!leads && !other.has_input()) {
      for (int i = 0; i < 1000; ++i) transport.poll();
    }
    other.swap(true);
  }

  Transport& transport;
  const SideChannel& other;
  bool leads;
  std::map<size_t, Buffers> by_size{};
};

template <bool UsesBuffers, class Transport>
double ping_pong(Side<Transport>& side, Case c) {
  Transport& transport = side.transport;
  const auto& [out, in] = side.buffers(c.size);
  char fill = 1;
  const auto send = [&, data = out.data()] {
    if (UsesBuffers) std::memset(data, fill, c.size);
    transport.send(data, c.size, 0);
  };
  const double round_ns = time_rounds(c.count, [&, &in = in](size_t rounds) {
    for (size_t i = 0; i < rounds; ++i) {
      if (UsesBuffers) ++fill;
      if (side.leads) send();
      transport.receive(in.data(), c.size, 0);
      transport.wait(0);
      if (UsesBuffers) in.expect(c.size, fill);
      if (!side.leads) send();
    }
    transport.wait(0);
  });
  in.expect(c.size, fill);
  return round_ns / 2;
}

// The receiver posts a window's receives before it answers the last window, as in fabtests and the OSU suite.
template <class Transport>
double windows(Side<Transport>& side, Case c) {
  constexpr size_t window = 64;
  Transport& transport = side.transport;
  const auto& buffers = side.buffers(c.size);
  const double each_ns = time_rounds(c.count / window + 1, [&](size_t rounds) {
    for (size_t round = 0; round < rounds; ++round) {
      if (side.leads) {
        transport.receive(buffers.in.data(), 0, 1);
        transport.wait(0);
        for (size_t i = 0; i < window; ++i) transport.send(buffers.out.data(), c.size, 0);
      } else {
        for (size_t i = 0; i < window; ++i) transport.receive(buffers.in.data(), c.size, 0);
        transport.send(buffers.out.data(), 0, 1);
      }
      transport.wait(0);
    }
  });
  if (!side.leads) buffers.in.expect(c.size, 1);
  return each_ns / window;
}

template <class Transport>
double stream(Side<Transport>& side, Case c) {
  constexpr size_t posted_receives = 128;
  Transport& transport = side.transport;
  const auto& buffers = side.buffers(c.size);
  const double each_ns = time_rounds(c.count, [&](size_t messages) {
    for (size_t i = 0; i < messages; ++i) {
      side.leads ? transport.send(buffers.out.data(), c.size, 0)
                 : transport.receive(buffers.in.data(), c.size, 0);
      transport.wait(posted_receives);
    }
    transport.wait(0);
    side.leads ? transport.receive(buffers.in.data(), 0, 1) : transport.send(buffers.out.data(), 0, 1);
    transport.wait(0);
  });
  if (!side.leads) buffers.in.expect(c.size, 1);
  return each_ns;
}

template <class Transport>
using PairTest = double (*)(Side<Transport>&, Case);

template <class Transport>
std::map<std::string, PairTest<Transport>> pair_tests() {
  return {{"latency", ping_pong<false, Transport>},
          {"used", ping_pong<true, Transport>},
          {"window", windows<Transport>},
          {"stream", stream<Transport>}};
}

// Between cases, both processes sleep.
template <class Transport>
void run_typed_cases(Side<Transport>& side, PairTest<Transport> test, BareLines& lines) {
  for (std::array<char, 64> text{};;) {
    Case c{};
    if (side.leads && std::fgets(text.data(), text.size(), stdin) != nullptr)
      c = parse_case(text.data()).value();
    if (const Case leaders = side.other.swap(c); !side.leads) c = leaders;
    if (c.count == 0) return;
    const double before_ns = lines.one_way_ns(side.leads);
    const double figure = test(side, c);
    side.finish();
    const double after_ns = lines.one_way_ns(side.leads);
    if (side.leads) std::printf("%.2f %.1f %.1f\n", figure, before_ns, after_ns);
    std::fflush(stdout);
  }
}

// `open(other, use)` calls `use` with each process's transport.
template <class Transport>
void run_pair(auto open, PairTest<Transport> test, const std::vector<Case>& cases) {
  if (std::getenv("BENCH_DENY_ATTACH") != nullptr) deny_attach();  // NOLINT(concurrency-mt-unsafe)
  BareLines lines;
  const auto run = [&](const SideChannel& other, bool leads) {
    pin_to_cpu(leads ? 0 : 1);
    open(other, [&](Transport&& transport) {
      Side<Transport> side{transport, other, leads};
      if (cases.empty()) run_typed_cases(side, test, lines);
      for (const Case& c : cases) {
        const double figure = test(side, c);
        if (leads) std::printf("%.2f\n", figure);
        side.finish();
      }
    });
  };
  Process follower([&](const SideChannel& leader) { run(leader, false); });
  run(follower, true);
  follower.wait();
}

// The exit status of a benchmark. `run` throws invalid_argument for a wrong command line.
int run_benchmark(const std::string& usage, auto run) {
  try {
    run();
    return 0;
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "%s\n%s%s", error.what(), usage.c_str(), pair_usage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "benchmark: %s\n", error.what());
    return 1;
  }
}

}  // namespace pinion::bench
