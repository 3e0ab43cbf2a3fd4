#include "test/sim/workload.h"

#include <algorithm>
#include <array>

#include "test/sim/cluster.h"

namespace pinion::sim {
namespace {

constexpr size_t largest_bytes = 400 << 10;
constexpr size_t most_live_transmits = 300, most_live_receives = 40;
constexpr uint64_t tag_count = 4;

class Workload {
 public:
  explicit Workload(uint64_t seed) : cluster_("workload", seed) {}
  std::string run(MrMode mode, Outcome& outcome);

 private:
  struct Action {
    void (Workload::*run)(Rank& rank, Seat& peer);
    unsigned usual_weight;
    bool breaks_things;
  };
  static const std::array<Action, 15> actions;

  void set_up();
  void act(unsigned count, bool with_faults);
  void heal();
  bool reconnect();

  size_t any_length();
  size_t any_piece_count() { return random_.chance(0.8) ? 1 : random_.between(2, max_iov_count); }
  std::optional<uint64_t> any_tag();
  uint64_t sometimes(double probability, uint64_t flag) { return random_.chance(probability) ? flag : 0; }
  SendPlan any_send(size_t length);

  void send(Rank& rank, Seat& peer) { ledger_.send(rank, peer, any_send(any_length())); }
  void flood(Rank& rank, Seat& peer);
  void receive(Rank& rank, Seat& peer);
  void cancel(Rank& rank, Seat& /*peer*/) { ledger_.cancel_one_receive(rank); }
  void transfer(Rank& rank, Seat& peer) { post_transfer(rank, peer, KeyFault::none); }
  void misuse_key(Rank& rank, Seat& peer);
  void post_transfer(Rank& rank, Seat& peer, KeyFault fault);
  void atomic(Rank& rank, Seat& peer);
  void remove_address(Rank& rank, Seat& peer);
  void compute(Rank& rank, Seat& /*peer*/) { rank.busy_until_ns = cluster_.world.now() + any_duration(); }
  void wait(Rank& /*rank*/, Seat& /*peer*/) { cluster_.run_for(any_duration()); }
  void stop(Rank& rank, Seat& peer);
  void exhaust_retries(Rank& rank, Seat& peer);
  void end_process(Rank& rank, Seat& peer);
  void lose_node(Rank& rank, Seat& /*peer*/) { cluster_.lose(rank.seat.node); }
  void restart(Rank& rank, Seat& peer);
  uint64_t any_duration() { return random_.between(1, uint64_t{1} << random_.between(12, 31)); }

  Cluster cluster_;
  Ledger& ledger_ = cluster_.ledger;
  Random& random_ = cluster_.world.random;
  std::vector<unsigned> weights_;
  double actions_per_step_ = 1;
};

const std::array<Workload::Action, 15> Workload::actions{{
    {&Workload::send, 300, false},
    {&Workload::flood, 6, false},
    {&Workload::receive, 350, false},
    {&Workload::cancel, 10, false},
    {&Workload::transfer, 120, false},
    {&Workload::misuse_key, 10, false},
    {&Workload::atomic, 60, false},
    {&Workload::remove_address, 10, false},
    {&Workload::compute, 4, false},
    {&Workload::wait, 20, false},
    {&Workload::stop, 2, false},
    {&Workload::exhaust_retries, 5, true},
    {&Workload::end_process, 4, true},
    {&Workload::lose_node, 2, true},
    {&Workload::restart, 20, true},
}};

// Each run leaves some actions out and favours others, which reaches states that an even mix does not.
void Workload::set_up() {
  cluster_.world.faults = {.handshake_loss = random_.pick({0.0, 0.0, 0.1}),
                           .packet_loss = random_.pick({0.0, 0.0, 0.003}),
                           .preemption = random_.pick({0.0, 0.01, 0.2})};
  cluster_.unmap_chance = random_.pick({0.0, 0.3});
  cluster_.sleep_chance = random_.pick({0.0, 0.5});
  // Queues are sized by a share of the memory, and transfers pin within it.
  cluster_.world.memory_bytes =
      random_.pick<size_t>({size_t{64} << 30, size_t{64} << 30, 8 << 20, 256 << 10});
  actions_per_step_ = random_.pick({0.1, 1.0, 8.0});
  const uint64_t seat_count = random_.between(2, 5);
  while (cluster_.seats.size() < seat_count) {
    cluster_.settings.unexpected_max_bytes = random_.pick<size_t>({32 << 10, 256 << 10, 64 << 20});
    cluster_.settings.unexpected_strict = random_.chance(0.3);
    if (!cluster_.seats.empty() && random_.chance(0.2)) {
      cluster_.add(cluster_.seats.back().node);
    } else {
      cluster_.add(random_.pick({mlx5_like, mlx5_like, no_srq, frugal}));
    }
  }
  const bool breaks_things = random_.chance(0.5);
  for (const Action& action : actions) {
    const bool allowed = breaks_things || !action.breaks_things;
    weights_.push_back(allowed ? action.usual_weight * random_.pick({0U, 1U, 1U, 3U}) : 0);
  }
  ++weights_[0];
}

size_t Workload::any_length() {
  // Limits tend to lie at powers of two, less a header.
  if (random_.chance(0.15)) return (size_t{1} << random_.between(6, 17)) - 40 + random_.below(42);
  return random_.below(
      random_.pick<size_t>({9, 9, 64, 256, 256, 2048, 2048, 20'000, 20'000, 140'000, largest_bytes}));
}

std::optional<uint64_t> Workload::any_tag() {
  return random_.chance(0.25) ? std::nullopt : std::optional(random_.below(tag_count));
}

SendPlan Workload::any_send(size_t length) {
  SendPlan plan{.length = length, .tag = any_tag(), .pieces = any_piece_count()};
  const bool injects = length <= max_inject_bytes && random_.chance(0.3);
  plan.flags = sometimes(0.3, FI_REMOTE_CQ_DATA) | (injects ? FI_INJECT : 0);
  if (injects && random_.chance(0.5)) return plan;
  plan.flags |= FI_COMPLETION | sometimes(0.03, FI_FENCE) | sometimes(0.1, FI_MORE) |
                random_.pick<uint64_t>({0, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE,
                                        sometimes(0.5, FI_MATCH_COMPLETE)});
  return plan;
}

void Workload::flood(Rank& rank, Seat& peer) {
  const SendPlan plan = any_send(random_.pick<size_t>({8, 200, 4096, 20'000}));
  for (uint64_t n = random_.between(20, 250); n != 0 && ledger_.send(rank, peer, plan);) --n;
}

void Workload::receive(Rank& rank, Seat& peer) {
  if (ledger_.live_receives(rank) >= most_live_receives) return;
  ReceivePlan plan{.capacity = random_.pick<size_t>({largest_bytes / 4, 30'000, 30'000, 8 + any_length()}),
                   .from = random_.chance(0.5) ? &peer : nullptr,
                   .tag = any_tag(),
                   .pieces = any_piece_count()};
  if (plan.tag) {
    plan.ignore = random_.pick<uint64_t>({0, 0, 1, UINT64_MAX});
    plan.flags = sometimes(0.2, FI_PEEK | sometimes(0.7, FI_CLAIM));
  } else if (random_.chance(0.2)) {
    plan = {.capacity = 30'000, .tag = std::nullopt, .flags = FI_MULTI_RECV};
  }
  ledger_.receive(rank, plan);
}

void Workload::post_transfer(Rank& rank, Seat& peer, KeyFault fault) {
  if (peer.rank == nullptr || !peer.rank->can_run()) return;
  RmaPlan plan{.length = std::max<size_t>(8, any_length()),
               .flags = sometimes(0.05, FI_FENCE) | sometimes(0.1, FI_MORE),
               .pieces = any_piece_count(),
               .fault = fault,
               .counted = random_.chance(0.1),
               .pinned = random_.chance(0.8)};
  if (random_.chance(0.4)) {
    plan.flags |= FI_READ;
  } else {
    plan.flags |= FI_WRITE | sometimes(0.2, FI_REMOTE_CQ_DATA) |
                  sometimes(fault == KeyFault::none ? 0.6 : 1, FI_DELIVERY_COMPLETE) |
                  sometimes(plan.length <= max_inject_bytes ? 0.3 : 0, FI_INJECT);
  }
  ledger_.rma(rank, peer, plan);
}

void Workload::misuse_key(Rank& rank, Seat& peer) {
  using enum KeyFault;
  if (random_.chance(0.3)) return ledger_.revoke_one_window();
  post_transfer(rank, peer, random_.pick({wrong_key, out_of_range, wrong_rights, closed}));
}

void Workload::atomic(Rank& rank, Seat& peer) {
  using enum AtomicPlan::Form;
  if (peer.rank == nullptr || !peer.rank->can_run()) return;
  ledger_.atomic(rank, peer,
                 {.form = random_.pick({add, fetch_add, compare_swap, read}),
                  .words = random_.between(1, random_.pick<size_t>({1, 1, 100, Ledger::max_atomic_words})),
                  .flags = sometimes(0.5, FI_DELIVERY_COMPLETE) | sometimes(0.03, FI_FENCE)});
}

// Its next use inserts the address again.
void Workload::remove_address(Rank& rank, Seat& peer) {
  ledger_.reap(rank);
  if (!ledger_.awaits(rank, peer) && rank.completions.empty()) rank.forget(peer);
}

void Workload::stop(Rank& rank, Seat& /*peer*/) {
  Process& process = rank.process;
  process.state = Process::State::stopped;
  cluster_.world.schedule(4 * any_duration(), [&process] {
    if (!process.dead()) process.state = Process::State::running;
  });
}

void Workload::exhaust_retries(Rank& rank, Seat& /*peer*/) {
  const Node* far = cluster_.world.exhaust_retries(rank.process);
  for (const Seat& seat : cluster_.seats) {
    if (&seat.node == far) ledger_.excuse(rank.seat, seat);
  }
}

void Workload::end_process(Rank& rank, Seat& /*peer*/) {
  Seat& seat = rank.seat;
  random_.chance(0.5) ? cluster_.kill(seat) : cluster_.close(seat);
  if (random_.chance(0.5)) restart(rank, seat);
}

void Workload::restart(Rank& /*rank*/, Seat& peer) {
  if (peer.rank != nullptr) return;
  // A link cannot open without its own buffers.
  const double failure = std::exchange(cluster_.world.faults.registration_failure, 0);
  cluster_.start(peer);
  cluster_.world.faults.registration_failure = failure;
}

void Workload::act(unsigned count, bool with_faults) {
  unsigned total_weight = 0;
  for (const unsigned weight : weights_) total_weight += weight;
  for (; count != 0 && cluster_.ok(); --count) {
    while (random_.chance(1 / (1 + actions_per_step_))) cluster_.step();
    size_t chosen = 0;
    for (uint64_t draw = random_.below(total_weight); draw >= weights_[chosen]; ++chosen)
      draw -= weights_[chosen];
    const size_t seat_count = cluster_.seats.size();
    const size_t own = random_.below(seat_count);
    Rank* rank = cluster_.seats[own].rank;
    if (rank == nullptr || !rank->can_run() || (actions[chosen].breaks_things && !with_faults)) continue;
    const bool is_swamped = ledger_.live_transmits(*rank) >= most_live_transmits;
    const auto action = is_swamped ? &Workload::receive : actions[chosen].run;
    (this->*action)(*rank, cluster_.seats[(own + random_.between(1, seat_count - 1)) % seat_count]);
  }
}

void Workload::heal() {
  cluster_.world.faults = {.preemption = cluster_.world.faults.preemption};
  for (Seat& seat : cluster_.seats) {
    if (seat.rank == nullptr) cluster_.start(seat);
  }
  const auto all_run = [this] {
    return std::ranges::all_of(cluster_.seats, [](const Seat& seat) { return seat.rank->can_run(); });
  };
  cluster_.run_until(all_run, 10 * second_ns, "resume every process");
}

// A connection to a rank that vanished in silence fails on its next use. After that, nothing may.
bool Workload::reconnect() {
  for (Seat& from : cluster_.seats) {
    for (Seat& to : cluster_.seats) {
      if (&from != &to) ledger_.send(*from.rank, to, {.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE});
    }
  }
  return cluster_.drain();
}

std::string Workload::run(MrMode mode, Outcome& outcome) {
  cluster_.mr_mode = mode;
  set_up();
  cluster_.world.faults.registration_failure = random_.pick({0.0, 0.0, 0.3});
  act(random_.pick({30U, 300U, 1000U}), true);
  heal();
  if (cluster_.ok() && reconnect()) {
    act(100, false);
    heal();
    cluster_.drain();
  }
  std::string failure = cluster_.finish();
  outcome = {cluster_.world.digest(), cluster_.world.totals, ledger_.tally()};
  return failure;
}

}  // namespace

std::string run_workload(uint64_t seed, Outcome& outcome) {
  // In one job of four, keys must be asked about.
  return Workload(seed).run({.offsets = seed % 4 == 0}, outcome);
}

}  // namespace pinion::sim
