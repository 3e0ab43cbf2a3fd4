#include "tools/check/coordinator.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <list>

#include "base/os/system.h"
#include "tools/check/plan.h"
#include "tools/files.h"
#include "tools/text.h"

namespace pinion::check {
namespace {

constexpr uint64_t tick_ns = 200 * millisecond_ns;
// A caller says hello at once. One that does not must not keep a descriptor.
constexpr uint64_t hello_ns = 10 * second_ns;
// A whole test may take as long as this many timeouts of one operation.
constexpr uint64_t timeouts_per_test = 12;
// To answer `stop`, which needs nothing of the fabric.
constexpr uint64_t stop_ns = 15 * second_ns;

struct Caller {
  Connection connection;
  uint64_t since_ns;
};

// Takes as long wherever the first difference is.
bool is_key(const std::string& given, const std::string& key) {
  int difference = given.size() != key.size() ? 1 : 0;
  for (size_t index = 0; index < std::min(given.size(), key.size()); ++index)
    difference |= given[index] ^ key[index];
  return difference == 0;
}

void accept_callers(int listener, std::list<Caller>& callers) {
  for (int count = 0; count < 256; ++count) {
    FileDescriptor socket(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) return;
    const int on = 1;
    setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    callers.push_back({Connection(std::move(socket)), now_ns()});
  }
}

}  // namespace

Coordinator::Coordinator(Run& run, uint64_t deadline_ns)
    : run_(run), deadline_ns_(deadline_ns), next_progress_ns_(now_ns() + second_ns) {}

void Coordinator::add(Member member, Connection connection) {
  const uint32_t rank = member.rank;
  seats_.emplace(rank, Seat{std::move(member), std::move(connection)});
}

void Coordinator::consider(Connection& caller, const Message& message, const std::string& key, bool by_hand) {
  std::optional<Hello> hello = decode_hello(message);
  if (hello && by_hand) hello->member.rank = static_cast<uint32_t>(seats_.size());
  if (!hello || !is_key(hello->key, key)) {
    caller.send({"refused", "the key is not this run's"});
  } else if (hello->version != PACKAGE_VERSION) {
    caller.send({"refused", "it runs Pinion " PACKAGE_VERSION});
  } else if (hello->member.rank >= run_.expected || seats_.contains(hello->member.rank)) {
    caller.send({"refused", "this place in the run is taken"});
  } else {
    caller.send({"welcome", std::to_string(milliseconds_until(deadline_ns_) / 1000)});
    add(std::move(hello->member), std::move(caller));
  }
}

void Coordinator::admit(FileDescriptor listener, const std::string& key, bool by_hand, uint64_t until_ns) {
  std::list<Caller> callers;
  while (seats_.size() < run_.expected && now_ns() < until_ns) {
    std::vector<pollfd> watched{{listener.get(), POLLIN}};
    for (const Caller& caller : callers) watched.push_back({caller.connection.descriptor(), POLLIN});
    poll(watched.data(), watched.size(), milliseconds_until(now_ns() + tick_ns));
    accept_callers(listener.get(), callers);
    callers.remove_if([&](Caller& caller) {
      const std::optional<Message> message = caller.connection.receive();
      if (message) consider(caller.connection, *message, key, by_hand);
      return message || !caller.connection.is_open() || now_ns() - caller.since_ns > hello_ns;
    });
    show_progress(fmt::format("{} of {} have joined", seats_.size(), counted(run_.expected, "process")));
  }
}

uint32_t Coordinator::member_on(const Running& running, size_t side) const {
  return run_.tests[running.turn.test].sides.at(side).member;
}

void Coordinator::start(const Schedule::Turn& turn, uint64_t timeout_ns) {
  const Test& test = run_.tests[turn.test];
  running_.emplace(turn.test, Running{turn, now_ns() + timeouts_per_test * timeout_ns});
  for (const Side& side : test.sides) {
    test_of_[side.member] = turn.test;
    connections_[side.member].send(
        encode(Order{&side == test.sides.data(), test.path.kind, side.rail ? side.rail->interface : "",
                     turn.depth, timeout_ns}));
  }
}

void Coordinator::stop(Running& running) {
  if (std::exchange(running.stopping, true)) return;
  running.limit_ns = now_ns() + stop_ns;
  for (size_t side = 0; side < 2; ++side) {
    if (!running.outcomes.at(side)) connections_[member_on(running, side)].send({"stop"});
  }
}

void Coordinator::read_from(uint32_t member) {
  Connection& connection = connections_[member];
  const auto test = test_of_.find(member);
  Running* running = test != test_of_.end() ? &running_.at(test->second) : nullptr;
  const size_t side = running != nullptr && member_on(*running, 1) == member ? 1 : 0;
  while (const std::optional<Message> message = connection.receive()) {
    if (running == nullptr || running->outcomes.at(side)) continue;
    if (message->front() == "say") {
      connections_[member_on(*running, 1 - side)].send(*message);
      continue;
    }
    running->outcomes.at(side) = decode_outcome(*message);
    if (!running->outcomes.at(side)) connection.close();
    if (!connection.is_open() || running->outcomes.at(side)->fault != Fault::none) stop(*running);
  }
  if (connection.is_open()) return;
  run_.members[member].lost = true;
  if (running == nullptr || running->outcomes.at(side)) return;
  running->outcomes.at(side) = {.fault = Fault::stopped};
  stop(*running);
}

void Coordinator::check_limit(Running& running) {
  if (now_ns() < running.limit_ns) return;
  if (!running.stopping) return stop(running);
  for (size_t side = 0; side < 2; ++side) {
    if (running.outcomes.at(side)) continue;
    connections_[member_on(running, side)].close();
    read_from(member_on(running, side));
  }
}

void Coordinator::run_tests(uint32_t pairs_per_node, uint64_t timeout_ns) {
  const FileDescriptor readiness(epoll_create1(EPOLL_CLOEXEC));
  for (auto& [rank, seat] : std::exchange(seats_, {})) {
    epoll_event event{EPOLLIN, {.u32 = static_cast<uint32_t>(connections_.size())}};
    if (epoll_ctl(readiness.get(), EPOLL_CTL_ADD, seat.connection.descriptor(), &event) != 0)
      cannot("watch a member");
    run_.members.push_back(std::move(seat.member));
    connections_.push_back(std::move(seat.connection));
  }
  plan_tests(run_, pairs_per_node);
  Schedule schedule(run_);
  size_t failures = 0;
  while (now_ns() < deadline_ns_) {
    for (const Schedule::Turn& turn : schedule.start_turns()) start(turn, timeout_ns);
    if (schedule.is_over()) break;
    std::array<epoll_event, 256> events{};
    const int count =
        epoll_wait(readiness.get(), events.data(), events.size(), milliseconds_until(now_ns() + tick_ns));
    for (int index = 0; index < count; ++index) read_from(events.at(static_cast<size_t>(index)).data.u32);
    for (auto entry = running_.begin(); entry != running_.end();) {
      Running& running = entry->second;
      check_limit(running);
      if (!running.outcomes[0] || !running.outcomes[1]) {
        ++entry;
        continue;
      }
      schedule.finish(running.turn, {*running.outcomes[0], *running.outcomes[1]});
      failures += run_.tests[entry->first].failed() ? 1 : 0;
      for (size_t side = 0; side < 2; ++side) test_of_.erase(member_on(running, side));
      entry = running_.erase(entry);
    }
    show_progress(
        fmt::format("{} of {} done{}{}", count_text(schedule.finished()), counted(run_.tests.size(), "test"),
                    failures > 0 ? ", " + count_text(failures) + " failed" : "",
                    schedule.finished() == run_.tests.size() ? "; measuring slow pairs again" : ""));
  }
  show_progress("", true);
}

// A terminal gets one line that changes. Under a launcher it is a log, and gets a line now and then.
void Coordinator::show_progress(const std::string& text, bool last) {
  const bool terminal = isatty(STDERR_FILENO) != 0;
  if (last ? !terminal || !progress_shown_ : now_ns() < next_progress_ns_) return;
  progress_shown_ = true;
  next_progress_ns_ = now_ns() + (terminal ? tick_ns : 5 * second_ns);
  const std::string line = last ? "" : "pinion check: " + text;
  std::ignore = write_all(STDERR_FILENO, terminal ? "\r\033[K" + line : line + "\n");
}

void Coordinator::dismiss(bool passed, const std::string& verdict) {
  for (const auto& [test, running] : running_) {
    for (size_t side = 0; side < 2; ++side) connections_[member_on(running, side)].send({"stop"});
  }
  for (Connection& connection : connections_) connection.send({"end", passed ? "0" : "1", verdict});
}

}  // namespace pinion::check
