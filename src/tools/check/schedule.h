// The order of a run's tests. A node is in one test at a time, so that no two share a port or a memory bus.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "tools/check/model.h"

namespace pinion::check {

class Schedule {
 public:
  // What the two sides are to do.
  struct Turn {
    size_t test;
    Depth depth;
  };

  explicit Schedule(Run& run);

  // The turns that can start now. When all is done, slow tests get two more turns, since other work on a node
  // or in the network may have been the cause.
  std::vector<Turn> start_turns();
  void finish(const Turn& turn, const std::array<Outcome, 2>& outcomes);

  [[nodiscard]] bool is_over() const { return running_ == 0 && waiting_ == 0 && repeats_left_ == 0; }
  [[nodiscard]] size_t finished() const { return finished_; }

 private:
  struct Node {
    bool busy = false;
    std::deque<size_t> waiting;  // tests whose first side is here, or whose second is
  };
  // With which ports a port could talk, and with which not.
  struct Reach {
    std::set<std::string> reached, unreached;
  };

  void enqueue(size_t test);
  void dequeue(size_t test);
  [[nodiscard]] std::array<Node*, 2> nodes_of(size_t test);
  [[nodiscard]] bool is_hopeless(const Test& test);
  [[nodiscard]] Depth depth_for(const Test& test) const;
  void start_on(Node& node, std::vector<Turn>& turns);

  Run& run_;
  std::map<std::string, Node> nodes_;
  std::set<Node*> freed_;  // since they were last given a turn
  std::map<std::string, Reach> reach_;
  std::set<std::pair<std::string, std::string>> broken_hosts_;
  std::set<std::pair<uint32_t, Path>> examined_;  // members that have had a thorough test
  size_t running_ = 0, waiting_ = 0, finished_ = 0;
  int repeats_left_ = 2;
};

}  // namespace pinion::check
