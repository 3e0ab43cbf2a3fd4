#include "test/sim/fake/world.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "test/sim/fake/objects.h"

namespace pinion::sim {
namespace {

constexpr size_t max_recorded_violations = 8;
// An address is 198.18, three bits for the rail, and thirteen for the node.
constexpr size_t max_rails = 8, max_nodes = 8190;
constexpr uint8_t shared_prefix_bits = 15, rail_prefix_bits = 19;

World* live_world = nullptr;
thread_local Process* running_process = nullptr;

[[noreturn]] void give_up(const std::string& reason) {
  std::ignore = std::fprintf(stderr, "simulator: %s\n", reason.c_str());
  std::abort();
}

}  // namespace

World& world() {
  if (live_world == nullptr) give_up("a verbs call outside any world");
  return *live_world;
}

bool world_exists() { return live_world != nullptr; }

RunAs::RunAs(Process* process) noexcept : previous_(std::exchange(running_process, process)) {}
RunAs::~RunAs() { running_process = previous_; }
Process* RunAs::current() noexcept { return running_process; }

Call::~Call() {
  const Process* caller = scope_.previous();
  if (caller == nullptr || caller->dead() || holds_mutex()) return;
  if (!world().random.chance(world().faults.preemption)) return;
  const int saved_errno = errno;
  for (int i = 0; i < 3; ++i) world().advance(world().latency());
  errno = saved_errno;
}

Process& Call::process() const {
  if (world().threaded_process != nullptr) return *world().threaded_process;
  if (scope_.previous() == nullptr) give_up("a verbs call outside any process");
  return *scope_.previous();
}

bool Process::runs() const { return state == State::running && blocked_until_ns <= world().now(); }

void Process::stir() {
  const RunAs simulator(nullptr);
  if (!std::exchange(stirred, true)) world().stirred.push_back(this);
}

size_t Process::count(std::string_view kind) const {
  return std::ranges::count_if(objects, [&](const auto& entry) { return entry.second->kind == kind; });
}

size_t Process::missing_receives() const {
  size_t missing = 0;
  for (const auto& [serial, object] : objects) {
    if (const auto* shared = dynamic_cast<const SharedReceiveQueue*>(object);
        shared != nullptr && !shared->nic->removed) {
      missing += shared->queue.most_posted - shared->queue.posted.size();
    }
  }
  return missing;
}

World::World(uint64_t seed) : random(seed) {
  if (live_world != nullptr) give_up("two worlds at once");
  live_world = this;
}

World::~World() { live_world = nullptr; }

Node& World::add_node(const Profile& profile, size_t rails, Wiring wiring) {
  return add_node(std::vector(rails, profile), wiring);
}

// Addresses are from the range set aside for benchmarks, and never reach a socket.
Node& World::add_node(const std::vector<Profile>& rails, Wiring wiring) {
  const size_t number = nodes_.size() + 1;
  if (number > max_nodes || rails.empty() || rails.size() > max_rails)
    give_up("no addresses for such a node");
  return add_node_at(
      rails, wiring,
      {.ip = {198, 18, static_cast<uint8_t>(number >> 8), static_cast<uint8_t>(number)}, .family = AF_INET});
}

Address World::home_ip() { return {.ip = {198, 19, 0, 1}, .family = AF_INET}; }

Node& World::add_home_node(const Profile& profile) {
  return add_node_at({profile}, Wiring::shared, home_ip());
}

Node& World::add_node_at(const std::vector<Profile>& rails, Wiring wiring, const Address& ip) {
  Node& node = nodes_.emplace_back(Node{.ip = ip});
  for (const Profile& profile : rails) {
    Address own = ip;
    own.ip[2] |= static_cast<uint8_t>(node.nics.size() << 5);
    nics_by_ip_[own] = &node.nics.emplace_back(
        Nic{.node = node,
            .profile = profile,
            .name = "sim" + std::to_string(node.nics.size()),
            .ip = own,
            .subnet = {own, wiring == Wiring::shared ? shared_prefix_bits : rail_prefix_bits},
            .has_router = wiring == Wiring::routed,
            .lid = profile.is_infiniband ? ++last_lid_ : uint16_t{0}});
    is_steady_ |= profile.gigabits != 0;
  }
  return node;
}

Process& World::spawn(Node& node) {
  return *node.processes.emplace_back(&processes_.emplace_back(Process{.node = node}));
}

Nic* World::nic_at(const Address& ip) {
  const auto found = nics_by_ip_.find({.ip = ip.ip, .family = ip.family});
  return found == nics_by_ip_.end() ? nullptr : found->second;
}

Node* World::node_at(const Address& ip) {
  Nic* nic = nic_at(ip);
  return nic == nullptr ? nullptr : &nic->node;
}

void World::kill(Process& process) {
  if (process.dead()) return;
  // Ending a listener frees the requests that nobody fetched.
  std::vector<std::shared_ptr<Object>> owned;
  owned.reserve(process.objects.size());
  for (const auto& [serial, object] : process.objects) owned.push_back(object->shared_from_this());
  // Queue pairs stop before their memory is unpinned.
  std::stable_partition(owned.begin(), owned.end(),
                        [](const auto& object) { return object->kind == std::string_view(QueuePair::name); });
  for (const auto& object : owned) object->on_process_death();
  process.state = Process::State::dead;
}

void World::lose(Node& node) {
  node.reachable = false;
  for (Process* process : node.processes) kill(*process);
}

Node* World::exhaust_retries(Process& process) {
  std::vector<QueuePair*> busy;
  for (const auto& [serial, object] : process.objects) {
    auto* pair = dynamic_cast<QueuePair*>(object);
    if (pair != nullptr && !pair->failed() && !(pair->unsent.empty() && pair->unacknowledged.empty())) {
      busy.push_back(pair);
    }
  }
  if (busy.empty()) return nullptr;
  QueuePair& victim = *busy[random.below(busy.size())];
  victim.fail_oldest(IBV_WC_RETRY_EXC_ERR);
  return node_at(ip_of(victim.attributes.ah_attr.grh.dgid));
}

void World::replace_pages(Process& process, const void* address, size_t length) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  for (const Nic& nic : process.node.nics) {
    for (const auto& [key, region] : nic.regions) {
      const auto region_start = reinterpret_cast<uintptr_t>(region->addr);
      if (region_start < start + length && start < region_start + region->length) {
        region->replaced.emplace_back(start, start + length);
      }
    }
  }
}

bool World::advance(uint64_t duration_ns) {
  const Exclusive exclusive;
  const RunAs simulator(nullptr);
  const uint64_t end = now_ + duration_ns;
  bool busy = false;
  while (!events_.empty() && events_.front().due_ns <= end) {
    std::pop_heap(events_.begin(), events_.end());
    const Event event = std::move(events_.back());
    events_.pop_back();
    now_ = std::max(now_, event.due_ns);
    const auto owner = event.owner.lock();
    if (event.owned && !owner) continue;
    digest_ = Random::mix(digest_ ^ event.due_ns);
    event.action();
    busy = true;
  }
  now_ = std::max(now_, end);
  return run_control_threads() || busy;
}

void World::schedule(uint64_t delay_ns, Object& owner, std::function<void()> action) {
  push({now_ + delay_ns, ++serials_, true, owner.weak_from_this(), std::move(action)});
}

void World::schedule(uint64_t delay_ns, std::function<void()> action) {
  push({now_ + delay_ns, ++serials_, false, {}, std::move(action)});
}

void World::push(Event event) {
  events_.push_back(std::move(event));
  std::push_heap(events_.begin(), events_.end());
}

uint64_t World::latency() {
  if (is_steady_) return random.between(microsecond_ns / 2, microsecond_ns);
  return random.between(microsecond_ns / 2, (random.chance(0.03) ? 500 : 5) * microsecond_ns);
}

void World::violation(const std::string& what) {
  if (violations_.size() < max_recorded_violations) violations_.push_back(what);
}

std::string World::leaks() const {
  std::map<std::string, size_t> counts;
  for (const auto& [handle, object] : objects_) ++counts[object->kind];
  std::string text;
  for (const auto& [kind, count] : counts) {
    text += (text.empty() ? "" : ", ") + std::to_string(count) + " " + kind;
  }
  return text;
}

void World::adopt(const void* handle, std::shared_ptr<Object> object, Process& process, const char* kind) {
  object->process = &process;
  object->kind = kind;
  object->serial = ++serials_;
  process.objects[object->serial] = object.get();
  objects_[handle] = std::move(object);
}

void World::release(const void* handle) {
  const auto entry = objects_.extract(handle);
  entry.mapped()->process->objects.erase(entry.mapped()->serial);
}

void World::check_alive(const void* handle, const char* kind) const {
  const auto found = objects_.find(handle);
  if (found == objects_.end() || found->second->kind != std::string_view(kind)) {
    give_up(std::string("use of a ") + kind + " that does not exist");
  }
}

}  // namespace pinion::sim
