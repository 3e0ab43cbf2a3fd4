// One device of a node, with one port: its address, its rate, what its adapter keeps, and what can go wrong.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/subnet.h"
#include "test/sim/fake/profile.h"

namespace pinion::sim {

struct MemoryRegion;
struct Node;
struct QueuePair;

enum class Wiring : uint8_t {
  shared,    // every rail is on one subnet
  separate,  // each has its own, and no route to the others
  routed,    // each has its own, and a router joins them
};

struct Removal {
  bool flushes = true;              // otherwise no request ever completes again
  bool loses_acknowledged = false;  // what it has acknowledged and not yet put in memory
};

// One direction of a port.
class Wire {
 public:
  // Takes the time that `bytes` need, and returns when the last of them has passed.
  uint64_t reserve(uint64_t bytes, unsigned gigabits);

 private:
  uint64_t free_ns_ = 0, free_for_short_ns_ = 0;
};

struct Nic {
  // Nothing passes either way. Unless it is `reported`, as when a switch further on fails, the port stays
  // active and raises no event. See also Faults::hang and Faults::late_request.
  void lose_carrier(bool reported = false);
  void restore_carrier();
  // Listeners stay bound. RoCE loses its GID too, and so all traffic.
  void remove_address();
  void restore_address();
  // For good. Completions that are in a queue stay readable; other calls fail with EIO, even those that
  // destroy an object.
  void remove(Removal how = {});
  // It is removed as soon as it has acknowledged a send whose receive has not completed.
  void remove_after_next_acknowledgement(bool flushes = true) { doom = {flushes, true}; }

  [[nodiscard]] bool carries() const;
  [[nodiscard]] bool has_route_to(const Address& far) const { return has_router || subnet.contains(far); }
  [[nodiscard]] bool reaches(const Nic& far) const;
  // When `bytes` that are sent now will have arrived.
  uint64_t send_to(Nic& far, uint64_t bytes);
  // GID 0, which no other node can reach.
  [[nodiscard]] Address link_local() const;

  Node& node;
  Profile profile;
  std::string name;
  Address ip;
  Subnet subnet;
  bool has_router = false;
  uint16_t lid = 0;  // a test that changes it makes remembered paths stale

  bool has_carrier = true, port_is_down = false, has_address = true;
  size_t longest_request =
      SIZE_MAX;  // longer ones vanish on their way out, as behind a switch with a small MTU
  std::optional<Removal> removed, doom;
  bool refuses_posts = false;  // once removed: a software device does, and a hardware one cannot tell
  uint64_t bytes_sent = 0, lost_acknowledged = 0;
  size_t most_queue_pairs = 0;

  std::unordered_map<uint32_t, QueuePair*> queue_pairs;
  std::vector<uint32_t> free_queue_pair_numbers;
  std::unordered_map<uint32_t, MemoryRegion*> regions;  // by lkey
  size_t pinned_bytes = 0;
  uint64_t firmware_free_ns = 0;
  Wire out, in;
};

Address link_local_of(const Address& ip);

}  // namespace pinion::sim
