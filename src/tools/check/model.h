// What `pinion check` knows of a run: its members, and the tests between them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/finding.h"

namespace pinion::check {

struct Rail {
  std::string name;       // "mlx5_0"
  std::string interface;  // by which FI_PINION_DEVICE can name it alone
  std::string subnet;
  uint64_t bits_per_second = 0;
  bool software = false;  // as Soft-RoCE, whose speed has nothing to do with its rate
};

// One process of the run.
struct Member {
  uint32_t rank = 0;
  std::string host;
  bool verbs_only = false;  // FI_PINION_LINK=verbs
  std::vector<Rail> rails;
  Findings findings;  // about its own node
  bool lost = false;
};

// What carries a test.
struct Path {
  enum class Kind : uint8_t { local, rail, all_rails };
  Kind kind = Kind::local;
  uint32_t rail = 0;  // the run's number for it, which is the same on every node

  [[nodiscard]] std::string name() const {
    if (kind == Kind::rail) return "rail " + std::to_string(rail);
    return kind == Kind::local ? "shared memory" : "all rails";
  }
  friend auto operator<=>(const Path&, const Path&) = default;
};

// Each depth includes the earlier ones. `thorough` adds replaced pages, closed keys and the curve.
enum class Depth : uint8_t { speed, data, thorough };

enum class Fault : uint8_t {
  none,
  stopped,  // because the other side failed
  // These may be the fault of either side, or of the network.
  transfer,
  damaged,
  // These are the fault of the side that reports them.
  setup,
  stale,
  live_key,
  crash
};
inline constexpr size_t fault_count = 8;

inline const char* name_of(Fault fault) noexcept {
  return enum_name(fault, {"none", "stopped", "transfer", "damaged", "setup", "stale", "live_key", "crash"});
}

inline constexpr size_t latency_bytes = 8;
inline constexpr size_t bandwidth_bytes = size_t{1} << 20;

struct CurvePoint {
  uint64_t bytes = 0;
  uint64_t latency_ns = 0;  // half a round trip
  uint64_t bytes_per_second = 0;
};

// What one side of a test found.
struct Outcome {
  Fault fault = Fault::none;
  std::string detail;
  std::string monitor;
  uint64_t latency_ns = 0;        // from the first side only
  uint64_t bytes_per_second = 0;  // while this side sent
  std::vector<CurvePoint> curve;  // from the first side only
};

struct Side {
  uint32_t member = 0;       // an index of Run::members
  std::optional<Rail> rail;  // on a path of one rail
  Outcome outcome;
};

struct Test {
  enum class State : uint8_t { pending, done, skipped };

  Path path;
  std::array<Side, 2> sides;
  Depth depth = Depth::data;
  State state = State::pending;

  [[nodiscard]] bool failed() const {
    return sides[0].outcome.fault != Fault::none || sides[1].outcome.fault != Fault::none;
  }
  [[nodiscard]] bool passed() const { return state == State::done && !failed(); }
  [[nodiscard]] uint64_t slower_direction() const {
    return std::min(sides[0].outcome.bytes_per_second, sides[1].outcome.bytes_per_second);
  }
  // The rate of the slower port; 0 where no speed follows from it.
  [[nodiscard]] uint64_t rate_bytes_per_second() const {
    const auto rate = [](const Side& side) {
      return side.rail && !side.rail->software ? side.rail->bits_per_second / 8 : 0;
    };
    return std::min(rate(sides[0]), rate(sides[1]));
  }
};

struct Run {
  uint32_t expected = 0;        // how many members were to come
  std::vector<Member> members;  // those that came, by rank
  std::vector<Test> tests;
  uint64_t pairs = 0;  // of members, that were chosen
  uint32_t min_rate_percent = 0;
  uint64_t elapsed_ns = 0;

  [[nodiscard]] uint64_t possible_pairs() const {
    return uint64_t{members.size()} * (members.size() - 1) / 2;
  }
  [[nodiscard]] const std::string& host_of(const Side& side) const { return members[side.member].host; }
  // What a fault in the network is blamed on: "node17 mlx5_0", or "node17" on other paths.
  [[nodiscard]] std::string port_of(const Side& side) const {
    return host_of(side) + (side.rail ? " " + side.rail->name : "");
  }
};

}  // namespace pinion::check
