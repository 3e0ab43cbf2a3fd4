// What a match costs as the queues grow, and how time and memory grow with a backlog. An engine sends to
// itself, so nothing but the protocol is measured.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "protocol/engine.h"

namespace pinion {
namespace {

// The bit that Open MPI ignores in every receive.
constexpr uint64_t ignored = uint64_t{1} << 32;

class Loop {
 public:
  Loop() {
    Settings settings;
    settings.unexpected_max_bytes = size_t{1} << 30;
    LinkSet links = open_links({.ip = {127, 0, 0, 1}, .family = AF_INET}, nullptr, settings);
    self_ = addresses_.insert(links.name);
    engine_ = Engine::create(std::move(links), settings, addresses_, regions_, {&queue_, &queue_});
  }

  void send(uint64_t tag) {
    ssize_t result = 0;
    do {
      result = engine_->send({{&word_, 1}, word_.iov_len, self_, FI_TAGGED | FI_INJECT, tag});
    } while (result == -FI_EAGAIN);
    if (result != 0) throw std::runtime_error("a send failed");
    engine_->progress();
  }
  void receive(uint64_t tag) {
    if (engine_->receive({{&word_, 1}, word_.iov_len, self_, FI_TAGGED | FI_COMPLETION, tag, ignored}) != 0) {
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

enum class Order : uint8_t { newest, random };

// One message sent, received and matched, while `waiting` receives (or messages) wait.
double match_ns(size_t waiting, bool messages_wait, Order order) {
  Loop loop;
  const auto leave = messages_wait ? &Loop::send : &Loop::receive;
  const auto claim = messages_wait ? &Loop::receive : &Loop::send;
  for (size_t tag = 0; tag < waiting; ++tag) (loop.*leave)(tag);
  std::mt19937 random(1);
  std::vector<uint32_t> tags(200000);
  for (uint32_t& tag : tags)
    tag = static_cast<uint32_t>(order == Order::random ? random() % waiting : waiting - 1);
  const double total_ns = time_ns([&] {
    for (const uint32_t tag : tags) {
      (loop.*claim)(tag);
      loop.expect_match(tag);
      (loop.*leave)(tag);
    }
  });
  return total_ns / static_cast<double>(tags.size());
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

// Two lines for scripts/bench. Neither a match nor a message should cost half as much again in a crowd.
void report(const std::string& measure, const char* unit, double value, const char* baseline,
            double baseline_value) {
  std::printf(R"({"measure":"%s","subject":"pinion","value":%.1f,"unit":"%s","goal":1.5})"
              "\n",
              measure.c_str(), value, unit);
  std::printf(R"({"measure":"%s","subject":"%s","value":%.1f,"unit":"%s"})"
              "\n",
              measure.c_str(), baseline, baseline_value, unit);
}

void run() {
  constexpr int repeats = 7;
  for (const Order order : {Order::newest, Order::random}) {
    for (const bool messages_wait : {false, true}) {
      double one = 1e18;
      double many = 1e18;
      for (int repeat = 0; repeat < repeats; ++repeat) {
        one = std::min(one, match_ns(1, messages_wait, order));
        many = std::min(many, match_ns(10000, messages_wait, order));
      }
      report(std::string("match: ") + (order == Order::newest ? "the newest" : "a random one") +
                 " of 10,000 waiting " + (messages_wait ? "messages" : "receives"),
             "ns", many, "among one", one);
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
