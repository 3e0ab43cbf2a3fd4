// A cluster in one thread: nodes, their devices and processes, a virtual clock and seeded chance.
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
#include "test/sim/fake/nic.h"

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
  // That a queue pair whose path goes down with requests outstanding never completes them, nor sends again,
  // as on Soft-RoCE. It still responds, and moving it to error still flushes it.
  double hang = 0;
  // That the sends and writes which meet a path that is down stay in the fabric for between half and all of
  // `lateness_ns`. Then they land, if the responder's queue pair lives and still expects them.
  double late_request = 0;
  uint64_t lateness_ns = 5 * second_ns;
  double busy_subnet_manager = 0;    // of each path query: ROUTE_ERROR with EINVAL
  double silent_subnet_manager = 0;  // likewise, with ETIMEDOUT
};

// The verbs calls and events of a whole world.
struct Totals {
  uint64_t failed_registrations = 0, receiver_not_ready = 0, retries_exceeded = 0;
  uint64_t connection_requests = 0, lost_handshakes = 0, data_before_established = 0;
  uint64_t hung_queue_pairs = 0, late_requests = 0, lost_acknowledged = 0;
  uint64_t path_queries = 0, route_errors = 0, backlog_rejections = 0, refused_queue_pairs = 0;
  uint64_t abandoned_queries = 0;   // answered, but their identifier was destroyed first
  uint64_t abandoned_requests = 0;  // destroyed while the kernel was still repeating them
};

struct CmId;
struct Context;
struct Object;
struct Process;

struct Node {
  Address ip;  // of the first device
  bool reachable = true;
  bool answers_arp_anywhere = false;  // so requests for its other devices reach the first, which refuses them
  std::deque<Nic> nics;
  std::vector<Process*> processes;
  std::multimap<uint16_t, CmId*> ports;

  [[nodiscard]] Address link_local() const { return link_local_of(ip); }
};

struct Process {
  enum class State : uint8_t { running, stopped, dead };

  Node& node;
  State state = State::running;
  bool stirred = false, in_handler = false;
  int64_t own_bytes = 0;  // heap and mappings taken by the code that ran as this process

  uint64_t alarm_ns = UINT64_MAX;  // when its timerfd expires
  uint64_t afterlife_ns = 0;       // a dead process waits out its destructors on a clock of its own
  uint64_t creep_ns = 0;  // how far its clock moves at each reading, as a real one does within a call
  std::map<uint64_t, Object*> objects;                // by age
  uint64_t blocked_until_ns = 0;                      // in a slow call, whose end its own clock shows already
  std::vector<std::shared_ptr<Context>> cm_contexts;  // librdmacm's own, one for each device

  // Something has happened that may give it work.
  void stir();
  [[nodiscard]] bool dead() const { return state == State::dead; }
  [[nodiscard]] bool runs() const;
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
  Nic* nic = nullptr;  // unless it belongs to no device
  const char* kind = nullptr;
  uint64_t serial = 0;
};

class World {
 public:
  explicit World(uint64_t seed);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  Node& add_node(const Profile& profile, size_t rails = 1, Wiring wiring = Wiring::shared);
  // With a device for each profile, eight at most.
  Node& add_node(const std::vector<Profile>& rails, Wiring wiring);
  // The one node whose addresses getifaddrs reports.
  Node& add_home_node(const Profile& profile);
  static Address home_ip();
  Process& spawn(Node& node);
  [[nodiscard]] Nic* nic_at(const Address& ip);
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
  // Mostly microseconds, and now and then a hundred times more, unless time is steady.
  uint64_t latency();
  // Whether some device has a rate, so that a test may measure time.
  [[nodiscard]] bool is_steady() const { return is_steady_; }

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
  size_t memory_bytes = size_t{64} << 30;  // of every node
  long cores = 1;                          // likewise
  Totals totals;
  uint64_t wires_busy_until_ns = 0;
  // What the other processes do while one waits in pause_briefly.
  std::function<void()> while_paused;
  // For tests with device memory: whether an address is some, and the pages behind a dma-buf, or null.
  std::function<bool(const void* address)> is_device_memory;
  std::function<void*(int fd, uint64_t offset, size_t length)> map_dmabuf;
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

  Node& add_node_at(const std::vector<Profile>& rails, Wiring wiring, const Address& ip);
  void push(Event event);

  uint64_t now_ = 1000 * second_ns;
  uint64_t serials_ = 0, digest_ = 0;
  bool is_steady_ = false;
  uint16_t last_lid_ = 0;
  std::vector<Event> events_;  // a heap
  std::deque<Node> nodes_;
  std::unordered_map<Address, Nic*, AddressHash> nics_by_ip_;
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
