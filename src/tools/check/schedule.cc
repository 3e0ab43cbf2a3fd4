#include "tools/check/schedule.h"

#include <algorithm>
#include <utility>

#include "tools/check/verdict.h"

namespace pinion::check {
namespace {

// Each failure costs a timeout, and this many show that it is the port's own.
constexpr size_t failures_of_a_dead_port = 3;

}  // namespace

Schedule::Schedule(Run& run) : run_(run) {
  for (size_t test = 0; test < run.tests.size(); ++test) enqueue(test);
}

std::array<Schedule::Node*, 2> Schedule::nodes_of(size_t test) {
  const auto& sides = run_.tests[test].sides;
  return {&nodes_[run_.host_of(sides[0])], &nodes_[run_.host_of(sides[1])]};
}

void Schedule::enqueue(size_t test) {
  const auto [one, other] = nodes_of(test);
  one->waiting.push_back(test);
  if (other != one) other->waiting.push_back(test);
  freed_.insert(one);
  ++waiting_;
}

void Schedule::dequeue(size_t test) {
  for (Node* node : nodes_of(test)) std::erase(node->waiting, test);
  --waiting_;
}

bool Schedule::is_hopeless(const Test& test) {
  const auto& [one, other] = test.sides;
  if (run_.members[one.member].lost || run_.members[other.member].lost) return true;
  if (test.path.kind == Path::Kind::all_rails)
    return broken_hosts_.contains(std::minmax(run_.host_of(one), run_.host_of(other)));
  if (test.path.kind == Path::Kind::local) return false;
  const auto is_dead = [this](const Side& side) {
    const Reach& reach = reach_[run_.port_of(side)];
    return reach.reached.empty() && reach.unreached.size() >= failures_of_a_dead_port;
  };
  return is_dead(one) || is_dead(other) || reach_[run_.port_of(one)].unreached.contains(run_.port_of(other));
}

// Replaced pages and closed keys depend on a member and its port, and not on the partner.
Depth Schedule::depth_for(const Test& test) const {
  if (test.state == Test::State::done) return Depth::speed;
  const auto is_examined = [&](const Side& side) { return examined_.contains({side.member, test.path}); };
  return std::ranges::all_of(test.sides, is_examined) ? Depth::data : Depth::thorough;
}

void Schedule::start_on(Node& node, std::vector<Turn>& turns) {
  for (size_t place = 0; !node.busy && place < node.waiting.size();) {
    const size_t index = node.waiting[place];
    Test& test = run_.tests[index];
    const auto [one, other] = nodes_of(index);
    if (one->busy || other->busy) {
      ++place;
      continue;
    }
    dequeue(index);
    if (!is_hopeless(test)) {
      one->busy = other->busy = true;
      ++running_;
      turns.push_back({index, depth_for(test)});
    } else if (test.state == Test::State::pending) {
      test.state = Test::State::skipped;
      ++finished_;
    }
  }
}

std::vector<Schedule::Turn> Schedule::start_turns() {
  std::vector<Turn> turns;
  while (true) {
    for (Node* node : std::exchange(freed_, {})) start_on(*node, turns);
    if (running_ > 0 || repeats_left_ == 0) return turns;
    --repeats_left_;
    for (const size_t test : slow_tests(run_)) enqueue(test);
  }
}

void Schedule::finish(const Turn& turn, const std::array<Outcome, 2>& outcomes) {
  Test& test = run_.tests[turn.test];
  for (Node* node : nodes_of(turn.test)) {
    node->busy = false;
    freed_.insert(node);
  }
  --running_;
  const auto any_is = [&outcomes](Fault fault) {
    return std::ranges::count(outcomes, fault, &Outcome::fault) > 0;
  };
  const bool passed = outcomes[0].fault == Fault::none && outcomes[1].fault == Fault::none;
  if (turn.depth == Depth::speed && passed) {
    for (size_t side = 0; side < 2; ++side) {
      uint64_t& speed = test.sides[side].outcome.bytes_per_second;
      speed = std::max(speed, outcomes[side].bytes_per_second);
    }
    return;
  }
  if (std::exchange(test.state, Test::State::done) == Test::State::pending) ++finished_;
  test.depth = turn.depth;
  const bool cut_off =
      any_is(Fault::transfer) && std::ranges::max(outcomes[0].fault, outcomes[1].fault) == Fault::transfer;
  for (size_t index = 0; index < 2; ++index) {
    Side& side = test.sides[index];
    side.outcome = outcomes[index];
    // A member that is known to fail needs no second proof.
    if (turn.depth == Depth::thorough && (passed || side.outcome.fault >= Fault::stale))
      examined_.emplace(side.member, test.path);
    if (!side.rail) continue;
    const std::string own = run_.port_of(side), other = run_.port_of(test.sides[1 - index]);
    if (cut_off) reach_[own].unreached.insert(other);
    if (passed && own != other) reach_[own].reached.insert(other);
  }
  if (cut_off) broken_hosts_.insert(std::minmax(run_.host_of(test.sides[0]), run_.host_of(test.sides[1])));
}

}  // namespace pinion::check
