// A cluster in one thread: nodes with one adapter each, their processes, a virtual clock and seeded chance.
// The fake libibverbs and librdmacm, and the replacements of the system seams, act on the one live World.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/address.h"
#include "base/os/system.h"
#include "test/sim/fake/exclusive.h"
#include "test/sim/fake/profile.h"

namespace pinion::sim {

inline constexpr uint64_t microsecond_ns = 1000;

// SplitMix64. The standard distributions differ between libraries, and a seed must mean one run everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15); }
  uint64_t below(uint64_t bound) { return next() % bound; }
  uint64_t between(uint64_t low, uint64_t high) { return low + below(high - low + 1); }
  bool chance(double probability) {
    return probability > 0 && static_cast<double>(next() >> 11) * 0x1p-53 < probability;
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[below(i)]);
  }

  static uint64_t mix(uint64_t value) {
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return value ^ (value >> 31);
  }

 private:
  uint64_t state_;
};

// Probabilities, which may be changed at any time.
struct Faults {
  double handshake_loss = 0;        // of each connection management message
  double packet_loss = 0;           // of each request and acknowledgement
  double registration_failure = 0;  // of each ibv_reg_mr
  double preemption = 0;            // that adapters and control threads run in the middle of a verbs call
};

// The verbs calls and events of a whole world.
struct Totals {
  uint64_t failed_registrations = 0, receiver_not_ready = 0, retries_exceeded = 0;
  uint64_t connection_requests = 0, lost_handshakes = 0, data_before_established = 0;
};

struct CmId;
struct Context;
struct MemoryRegion;
struct Object;
struct QueuePair;

struct Node {
  Profile profile;
  Address ip;
  bool reachable = true;

  // What the kernel and the adapter keep.
  std::map<uint16_t, CmId*> ports;
  std::unordered_map<uint32_t, QueuePair*> queue_pairs;
  std::vector<uint32_t> free_queue_pair_numbers;
  std::unordered_map<uint32_t, MemoryRegion*> regions;  // by lkey
  size_t pinned_bytes = 0;

  // GID 0, which no other node can reach.
  [[nodiscard]] Address link_local() const;
};

struct Process {
  enum class State : uint8_t { running, stopped, dead };

  Node& node;
  State state = State::running;
  bool stirred = false;
  int64_t own_bytes = 0;  // heap and mappings taken by the code that ran as this process

  uint64_t alarm_ns = UINT64_MAX;       // when its timerfd expires
  uint64_t afterlife_ns = 0;            // a dead process waits out its destructors on a clock of its own
  std::map<uint64_t, Object*> objects;  // by age
  std::shared_ptr<Context> cm_context;

  // Something has happened that may give it work.
  void stir();
  [[nodiscard]] bool dead() const { return state == State::dead; }
  [[nodiscard]] size_t count(std::string_view kind) const;
  // How many buffers its shared receive queues hold less than they once did.
  [[nodiscard]] size_t missing_receives() const;
};

// Anything that a verbs or rdma_cm call creates.
struct Object : std::enable_shared_from_this<Object> {
  virtual ~Object() = default;
  // What the kernel does about it when its process dies.
  virtual void on_process_death() {}

  Process* process = nullptr;
  const char* kind = nullptr;
  uint64_t serial = 0;
};

class World {
 public:
  explicit World(uint64_t seed);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  Node& add_node(const Profile& profile);
  // The one node whose addresses getifaddrs reports.
  Node& add_home_node(const Profile& profile);
  static Address home_ip();
  Process& spawn(Node& node);
  [[nodiscard]] Node* node_at(const Address& ip);

  // The kernel ends the process's connections. Its objects must still be destroyed, which sends nothing.
  void kill(Process& process);
  // The node falls silent and its processes die unannounced. Setting `reachable` again restarts it.
  void lose(Node& node);
  // Breaks one of the process's busy queue pairs, as if its retries had run out. Returns the node at its far
  // end, or null if none is busy.
  Node* exhaust_retries(Process& process);
  // The pages of this range are replaced: registrations keep the old ones, and using those is a violation.
  void replace_pages(Process& process, const void* address, size_t length);

  [[nodiscard]] uint64_t now() const { return now_; }
  // Lets adapters, kernels and control threads run. Returns whether any did something.
  bool advance(uint64_t duration_ns);
  // `action` is dropped if `owner` has been destroyed by then.
  void schedule(uint64_t delay_ns, Object& owner, std::function<void()> action);
  void schedule(uint64_t delay_ns, std::function<void()> action);
  // Mostly microseconds, and now and then a hundred times more.
  uint64_t latency();

  // Records something that an adapter would punish, or that would hang in the real libraries.
  void violation(const std::string& what);
  [[nodiscard]] const std::vector<std::string>& violations() const { return violations_; }
  // The objects that are still alive, such as "2 queue pair", or nothing.
  [[nodiscard]] std::string leaks() const;
  // Differs between runs whose events differ.
  [[nodiscard]] uint64_t digest() const { return digest_; }

  void adopt(const void* handle, std::shared_ptr<Object> object, Process& process, const char* kind);
  void release(const void* handle);
  // Ends the run if the handle is not alive.
  void check_alive(const void* handle, const char* kind) const;

  Random random;
  Faults faults;
  size_t memory_bytes = size_t{64} << 30;  // of every node, which has one core
  Totals totals;
  // What the other processes do while one waits in pause_briefly.
  std::function<void()> while_paused;
  // Set, before any thread starts, by a test with real threads. They all run as this process.
  Process* threaded_process = nullptr;
  std::vector<Process*> stirred;
  std::unordered_map<uint64_t, CmId*> cm_ids;  // by serial

 private:
  struct Event {
    uint64_t due_ns, order;
    bool owned;
    std::weak_ptr<Object> owner;
    std::function<void()> action;

    bool operator<(const Event& other) const {
      return due_ns != other.due_ns ? due_ns > other.due_ns : order > other.order;
    }
  };

  Node& add_node_at(const Profile& profile, const Address& ip);
  void push(Event event);

  uint64_t now_ = 1000 * second_ns;
  uint64_t serials_ = 0, digest_ = 0;
  std::vector<Event> events_;  // a heap
  std::deque<Node> nodes_;
  std::unordered_map<Address, Node*, AddressHash> nodes_by_ip_;
  std::deque<Process> processes_;
  std::unordered_map<const void*, std::shared_ptr<Object>> objects_;
  std::vector<std::string> violations_;
};

World& world();
bool world_exists();

// Code in this scope runs as the given process, and is charged for the memory that it takes. Null stands for
// the simulator itself.
class RunAs {
 public:
  explicit RunAs(Process* process) noexcept;
  explicit RunAs(Process& process) noexcept : RunAs(&process) {}
  RunAs(const RunAs&) = delete;
  RunAs& operator=(const RunAs&) = delete;
  ~RunAs();

  [[nodiscard]] Process* previous() const noexcept { return previous_; }
  static Process* current() noexcept;

 private:
  Process* previous_;
};

// Runs some of the handlers whose descriptors are readable. Returns whether any descriptor was.
bool run_control_threads();
// Whether the running code holds a mutex, which a control thread might need.
bool holds_mutex() noexcept;
// Shown if the process crashes, so that the run can be repeated.
void set_crash_note(const std::string& note);

}  // namespace pinion::sim
