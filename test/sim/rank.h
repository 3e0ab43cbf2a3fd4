// One simulated process with one endpoint: the production engine over the production verbs link.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "base/containers/list.h"
#include "engine/engine.h"
#include "link/verbs/verbs_domain.h"
#include "memory/gpu/device_paths.h"
#include "test/sim/buffer.h"
#include "test/sim/fake/world.h"

namespace pinion::sim {

class Rank;

// A place in the job. Its ranks follow one another at the same address.
struct Seat {
  size_t number;
  Node& node;
  Address address;
  Rank* rank = nullptr;
  size_t home = 0;  // which of the node's devices has the address
};

// The node's devices that have not been removed, with `home` first.
std::vector<Adapter> rails_of(const Node& node, size_t home = 0);

// Memory that peers may reach, as after fi_mr_reg.
class Window {
 public:
  Window(Rank& owner, size_t length, Access access, bool counted = false, bool pinned = true);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window() { close(); }

  void close();
  [[nodiscard]] bool is_open() const { return region_ != nullptr; }
  [[nodiscard]] uint64_t address() const { return address_; }  // as peers name it

  Rank& owner;
  Buffer memory;
  uint64_t key = 0;
  ListHook hook;

 private:
  Region* region_ = nullptr;
  uint64_t address_ = 0;
};

class Rank {
 public:
  Rank(Seat& place, const Settings& chosen, MrMode mode, Arena& arena);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank() { close(); }

  // Closes the endpoint, then its regions and its domain.
  void close();
  [[nodiscard]] bool is_open() const { return engine_ != nullptr; }
  [[nodiscard]] bool can_run() const { return is_open() && !in_call_ && process.runs(); }

  // Runs `action` on the engine as this process.
  template <class Action>
  auto call(Action action) {
    const Entry entry(*this);
    process.stir();
    return action(*engine_);
  }
  bool progress();
  // As in a blocking read of a completion queue: it makes no progress until its descriptor is readable.
  void try_to_sleep();
  [[nodiscard]] bool is_asleep();
  // Inserts the seat's address on first use.
  fi_addr_t index_of(const Seat& peer);
  void forget(const Seat& peer);
  [[nodiscard]] const EndpointStats& stats() const { return engine_->stats(); }
  // As fi_mr_regattr and fi_close do for GPU memory that peers may read and write.
  Region& open_gpu_region(Range range);
  void close_region(Region& region);
  // The live requests in words, or nothing.
  [[nodiscard]] std::string census();

  Seat& seat;
  Process& process;
  const Settings settings;
  BufferPool buffers;
  AddressTable addresses;
  CompletionQueue completions{0};
  Counter transmits;  // of every kind
  uint64_t accepted_transmits = 0;
  uint64_t busy_until_ns = 0;  // computing, and so not polling

 private:
  friend class Window;

  class Entry {
   public:
    explicit Entry(Rank& rank) : rank_(rank), scope_(rank.process) { rank_.in_call_ = true; }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { rank_.in_call_ = false; }

   private:
    Rank& rank_;
    RunAs scope_;
  };

  std::unique_ptr<VerbsDomain> open_domain();

  bool in_call_ = false;
  int sleeping_on_ = -1;
  std::unordered_map<size_t, fi_addr_t> indices_;  // by seat
  List<Window, &Window::hook> windows_;
  std::unique_ptr<VerbsDomain> domain_;
  std::optional<DevicePaths> device_paths_;
  RegionTable regions_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace pinion::sim
