// What a match costs as the queues grow, and how time and memory grow with a backlog. An engine sends to
// itself, so nothing but the protocol is measured.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace pinion {
namespace {

// The bit that Open MPI ignores in every receive.
constexpr uint64_t protocol_bit = uint64_t{1} << 32;

class Loop {
 public:
  explicit Loop(uint64_t ignore = protocol_bit) : ignore_(ignore) {
    Settings settings;
    settings.unexpected_max_bytes = size_t{1} << 30;
    LinkSet links = open_links({.ip = {127, 0, 0, 1}, .family = AF_INET}, nullptr, settings);
    self_ = addresses_.insert(links.name);
    engine_ = std::make_unique<Engine>(std::move(links), settings, addresses_, regions_,
                                       Bindings{&queue_, &queue_});
  }

  void send(uint64_t tag) {
    ssize_t result = 0;
    do {
      result =
          engine_->send(engine_->member(), {{&word_, 1}, word_.iov_len, self_, FI_TAGGED | FI_INJECT, tag});
    } while (result == -FI_EAGAIN);
    if (result != 0) throw std::runtime_error("a send failed");
    engine_->progress();
  }
  void receive(uint64_t tag) {
    if (engine_->receive(engine_->inbox(),
                         {{&word_, 1}, word_.iov_len, self_, FI_TAGGED | FI_COMPLETION, tag, ignore_}) != 0) {
      throw std::runtime_error("a receive failed");
    }
  }
  void expect_match(uint64_t tag) {
    if (queue_.ready() != 1 || queue_.pop().tag != tag) throw std::runtime_error("the wrong match");
  }
  [[nodiscard]] double peak_bytes() const {
    return static_cast<double>(engine_->stats().unexpected_pool.peak_bytes.get());
  }

 private:
  uint64_t ignore_;
  uint64_t value_ = 0;
  iovec word_{&value_, sizeof value_};
  fi_addr_t self_;
  AddressTable addresses_;
  RegionTable regions_;
  CompletionQueue queue_{0};
  std::unique_ptr<Engine> engine_;
};

template <class Work>
double time_ns(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

struct Choice {
  const char* detail;
  uint64_t ignore;
};

// Keeps so many receives (or messages) waiting, and replaces each that matches.
class Crowd {
 public:
  Crowd(size_t waiting, bool messages_wait, const Choice& choice)
      : waiting_(waiting),
        leave_(messages_wait ? &Loop::send : &Loop::receive),
        claim_(messages_wait ? &Loop::receive : &Loop::send),
        loop_(choice.ignore) {
    for (size_t index = 0; index < waiting; ++index) (loop_.*leave_)(tag_of(index));
  }

  // One message sent, received and matched. Tags are drawn in batches, as a long list of them would take the
  // cache that is being measured.
  double match_ns() {
    constexpr size_t batches = 100;
    std::array<uint64_t, 500> tags{};
    double total_ns = 0;
    for (size_t batch = 0; batch < batches; ++batch) {
      for (uint64_t& tag : tags) tag = tag_of(random_() % waiting_);
      total_ns += time_ns([&] {
        for (const uint64_t tag : tags) {
          (loop_.*claim_)(tag);
          loop_.expect_match(tag);
          (loop_.*leave_)(tag);
        }
      });
    }
    return total_ns / static_cast<double>(batches * tags.size());
  }

 private:
  static uint64_t tag_of(uint64_t index) { return index << 33; }

  size_t waiting_;
  void (Loop::*leave_)(uint64_t);
  void (Loop::*claim_)(uint64_t);
  std::minstd_rand random_{1};
  Loop loop_;
};

struct Turn {
  double few_ns;
  double many_ns;
};

// The median turn, by ratio.
Turn compare_crowds(bool messages_wait, const Choice& choice) {
  Crowd few(1000, messages_wait, choice);
  Crowd many(10000, messages_wait, choice);
  std::vector<Turn> turns(31);
  for (Turn& turn : turns) turn = {few.match_ns(), many.match_ns()};
  std::ranges::sort(turns, {}, [](const Turn& turn) { return turn.many_ns / turn.few_ns; });
  return turns[turns.size() / 2];
}

struct Growth {
  double ns = 1e18;
  double bytes = 0;
};

// All the messages arrive first and are received in reverse.
void measure_backlog(size_t count, Growth& best) {
  Loop loop;
  best.ns = std::min(best.ns, time_ns([&] {
                       for (size_t tag = 0; tag < count; ++tag) loop.send(tag);
                       for (size_t tag = count; tag-- > 0;) {
                         loop.receive(tag);
                         loop.expect_match(tag);
                       }
                     }));
  best.bytes = loop.peak_bytes();
}

// Two lines for scripts/bench.
void report(const std::string& measure, const char* unit, double value, const char* baseline,
            double baseline_value) {
  std::printf(R"({"measure":"%s","subject":"pinion","value":%.1f,"unit":"%s"})"
              "\n",
              measure.c_str(), value, unit);
  std::printf(R"({"measure":"%s","subject":"%s","value":%.1f,"unit":"%s"})"
              "\n",
              measure.c_str(), baseline, baseline_value, unit);
}

void run() {
  constexpr int repeats = 21;
  for (const Choice& choice : {Choice{"", protocol_bit}, Choice{", 32 bits ignored", UINT32_MAX}}) {
    for (const bool messages_wait : {false, true}) {
      const Turn median = compare_crowds(messages_wait, choice);
      report(std::string("match: a random one of 10,000 waiting ") +
                 (messages_wait ? "messages" : "receives") + choice.detail,
             "ns", median.many_ns, "of 1,000", median.few_ns);
    }
  }
  Growth small;
  Growth large;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    measure_backlog(10000, small);
    measure_backlog(100000, large);
  }
  report("backlog of 100,000 messages: time for each", "ns", large.ns / 100000, "of 10,000",
         small.ns / 10000);
  report("backlog of 100,000 messages: memory for each", "B", large.bytes / 100000, "of 10,000",
         small.bytes / 10000);
}

}  // namespace
}  // namespace pinion

int main() {
  try {
    pinion::run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "match_bench: %s\n", error.what());
    return 1;
  }
}
