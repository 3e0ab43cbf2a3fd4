// A short job whose network fails. Unlike the long one, it excuses nothing: every operation must succeed.
#include <algorithm>

#include "test/sim/cluster.h"
#include "test/sim/workload.h"

namespace pinion::sim {
namespace {

constexpr size_t striped_bytes = 300 << 10;
// Their outages together stay below the peer timeout.
constexpr unsigned most_faults = 3;
constexpr uint64_t longest_outage_ns = 15 * second_ns;

class OutageWorkload {
 public:
  explicit OutageWorkload(uint64_t seed) : cluster_("outages", seed) {}
  std::string run(Outcome& outcome);

 private:
  void set_up();
  void introduce();
  void operate(Seat& from, Seat& to);
  void break_something(Seat& seat);
  void lose_for_good(Nic& nic);
  void excuse_lost_acknowledgements();
  size_t any_length() {
    return 8 +
           random_.below(random_.chance(0.03) ? striped_bytes : random_.pick<size_t>({8, 200, 3000, 40'000}));
  }
  uint64_t any_duration() { return random_.between(1, longest_outage_ns >> random_.pick({0, 2, 4, 14})); }

  Cluster cluster_;
  World& world_ = cluster_.world;
  Ledger& ledger_ = cluster_.ledger;
  Random& random_ = world_.random;
  size_t rails_ = 1;
  // The only rail that may go for good, so that each pair keeps one.
  std::optional<size_t> expendable_rail_;
};

void OutageWorkload::set_up() {
  world_.faults = {.handshake_loss = random_.pick({0.0, 0.0, 0.05}),
                   .preemption = random_.pick({0.0, 0.05}),
                   .hang = random_.pick({0.0, 0.7}),
                   .late_request = random_.pick({0.0, 0.7}),
                   .busy_subnet_manager = random_.pick({0.0, 0.1})};
  world_.memory_bytes = 16 << 20;
  cluster_.sleep_chance = random_.pick({0.0, 0.5});
  cluster_.mr_mode = {.offsets = random_.chance(0.25)};
  cluster_.settings.repeat_writes = random_.chance(0.5);
  rails_ = random_.pick<size_t>({1, 2, 2, 3});
  const Wiring wiring = random_.pick({Wiring::shared, Wiring::separate, Wiring::routed});
  for (size_t count = random_.chance(0.15) ? 3 : 2; count != 0; --count) {
    const Profile profile = random_.pick({mlx5_like, mlx5_like, no_srq});
    cluster_.add(world_.add_node(profile, rails_, wiring), random_.below(rails_));
  }
}

// Peers learn each other's rails at their first contact.
void OutageWorkload::introduce() {
  for (Seat& from : cluster_.seats) {
    for (Seat& to : cluster_.seats) {
      if (&from != &to) ledger_.atomic(*from.rank, to, {AtomicPlan::Form::fetch_add});
    }
  }
  cluster_.settle();
  if (rails_ > 1) expendable_rail_ = random_.below(rails_);
}

void OutageWorkload::operate(Seat& from, Seat& to) {
  using enum AtomicPlan::Form;
  if (!from.rank->can_run() || !to.rank->can_run()) return;
  const uint64_t fence = random_.chance(0.05) ? FI_FENCE : 0;
  const size_t length = any_length();
  switch (random_.below(8)) {
    case 0:
    case 1:
      ledger_.atomic(*from.rank, to,
                     {random_.pick({add, fetch_add, compare_swap}), random_.between(1, 3), fence});
      break;
    case 2:
      ledger_.rma(*from.rank, to, {.length = length, .flags = FI_READ | fence});
      break;
    case 3: {
      const size_t written = cluster_.settings.repeat_writes ? length : length + 64;
      const uint64_t inject = written <= max_inject_bytes && random_.chance(0.3) ? FI_INJECT : 0;
      const uint64_t data = random_.chance(0.2) ? FI_REMOTE_CQ_DATA : 0;
      ledger_.rma(*from.rank, to, {written, FI_WRITE | FI_DELIVERY_COMPLETE | fence | inject | data});
      break;
    }
    default:
      const uint64_t level = random_.pick<uint64_t>({0, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE});
      ledger_.send(*from.rank, to, {.length = length, .flags = FI_COMPLETION | level | fence});
      if (random_.chance(0.8)) ledger_.receive(*to.rank, {.capacity = length});
  }
}

void OutageWorkload::lose_for_good(Nic& nic) {
  const uint64_t way = random_.below(4);
  if (way == 0) return nic.lose_carrier();
  if (way == 1) return nic.remove_after_next_acknowledgement();
  nic.remove({.flushes = way == 2});
}

void OutageWorkload::break_something(Seat& seat) {
  Nic& nic = seat.node.nics[random_.below(rails_)];
  Process& process = seat.rank->process;
  switch (random_.below(8)) {
    case 0:
      world_.exhaust_retries(process);
      break;
    case 1:
      nic.remove_address();
      world_.schedule(any_duration(), [&nic] { nic.restore_address(); });
      break;
    case 2:
      process.state = Process::State::stopped;
      world_.schedule(any_duration(), [&process] { process.state = Process::State::running; });
      break;
    case 3:
    case 4:
      if (expendable_rail_) return lose_for_good(seat.node.nics[*expendable_rail_]);
      [[fallthrough]];
    default:
      nic.lose_carrier(random_.chance(0.5));
      world_.schedule(any_duration(), [&nic] { nic.restore_carrier(); });
  }
}

// The one thing that may end a session. It must still lose nothing in silence, which the order of the
// messages and atomics that do succeed shows.
void OutageWorkload::excuse_lost_acknowledgements() {
  for (const Seat& seat : cluster_.seats) {
    if (std::ranges::any_of(seat.node.nics, &Nic::lost_acknowledged)) ledger_.excuse(seat);
  }
}

std::string OutageWorkload::run(Outcome& outcome) {
  set_up();
  cluster_.after_world_runs = [this] { excuse_lost_acknowledgements(); };
  if (random_.chance(0.8)) introduce();
  const size_t count = cluster_.seats.size();
  unsigned faults = 0;
  for (uint64_t actions = random_.between(10, 40); actions != 0 && cluster_.ok(); --actions) {
    const size_t own = random_.below(count);
    operate(cluster_.seats[own], cluster_.seats[(own + random_.between(1, count - 1)) % count]);
    while (random_.chance(0.5)) cluster_.step();
    if (faults < most_faults && random_.chance(0.12)) {
      ++faults;
      break_something(cluster_.seats[random_.below(count)]);
    }
    // So that the next fault may fall in the middle of a resume.
    if (faults != 0 && random_.chance(0.05)) cluster_.run_for(random_.below(2 * second_ns));
  }
  const auto all_run = [this] {
    return std::ranges::all_of(cluster_.seats, [](const Seat& seat) { return seat.rank->can_run(); });
  };
  if (cluster_.run_until(all_run, 2 * longest_outage_ns, "resume every process")) cluster_.drain();
  for (const Seat& seat : cluster_.seats) {
    for (const RailStats& rail : seat.rank->stats().rail) outcome.resumptions += rail.resumptions.get();
  }
  std::string failure = cluster_.finish();
  outcome = {world_.digest(), world_.totals, ledger_.tally(), outcome.resumptions};
  return failure;
}

}  // namespace

std::string run_outage_workload(uint64_t seed, Outcome& outcome) { return OutageWorkload(seed).run(outcome); }

}  // namespace pinion::sim
