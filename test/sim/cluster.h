// A job of simulated ranks, the loop that runs them, and the checks that end every run.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "test/sim/ledger.h"

namespace pinion::sim {

// What the simulated processes have warned of.
struct Warnings {
  std::vector<std::string> shown;  // as a user would see them
  std::set<std::string> distinct;  // shown or only counted; the first few hundred

  [[nodiscard]] bool mention(std::string_view text) const;
};

// The default settings, but for a monitor that the simulator itself feeds.
Settings simulated_settings();

class Cluster {
 public:
  Cluster(const std::string& name, uint64_t seed);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  // A seat with a running rank, on a new node or beside others.
  Seat& add(const Profile& profile = mlx5_like, size_t rails = 1, Wiring wiring = Wiring::shared) {
    return add(world.add_node(profile, rails, wiring));
  }
  // Its address is that of the node's device number `home`.
  Seat& add(Node& node, size_t home = 0);
  Seat& add_empty(Node& node, size_t home = 0);
  void start(Seat& seat);
  void close(Seat& seat);
  void kill(Seat& seat);
  void lose(Node& node);

  // Lets some time pass, and most ranks poll.
  void step();
  void run_for(uint64_t duration_ns);
  // False after a violation, which running out of time is too.
  bool run_until(const std::function<bool()>& done, uint64_t limit_ns, const char* goal);
  // Until all that was posted has ended, receives that nothing matches excepted.
  bool settle(uint64_t limit_ns = 200 * second_ns);
  // Receives whatever is left, then checks the history and that no request lives on.
  bool drain();
  // Closes everything. Returns what went wrong, with the seed, or nothing.
  [[nodiscard]] std::string finish();
  [[nodiscard]] bool ok() const { return world.violations().empty(); }

  World world;
  Settings settings = simulated_settings();  // of the ranks that start from now on
  MrMode mr_mode;                            // likewise
  double unmap_chance = 0;
  double sleep_chance = 0;                 // that a rank with nothing to do blocks
  std::function<void()> after_world_runs;  // in each step, before the ranks poll
  Warnings warnings;
  std::deque<Seat> seats;

 private:
  bool poll(Rank& rank, unsigned times);
  void check_budget(const Rank& rank);
  std::string census();

  std::string title_;
  Arena arena_;
  std::list<Rank> ranks_;  // closed ones too, since the history names them
  std::vector<Rank*> open_ranks_;
  std::unordered_map<const Process*, Rank*> by_process_;
  unsigned idle_steps_ = 0;
  uint64_t next_timers_ns_ = 0;

 public:
  Ledger ledger;  // last, since it holds the ranks' buffers
};

}  // namespace pinion::sim
