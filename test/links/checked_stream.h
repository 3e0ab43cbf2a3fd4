// Keeps every kind of operation in flight to one peer, which does the same. An error, or anything that is
// lost, doubled, reordered or changed, abandons the test.
#pragma once

#include <array>
#include <span>

#include "api/harness/rank.h"

namespace pinion::test {

class CheckedStream {
 public:
  // Of operations that have completed.
  struct Counts {
    uint64_t sends = 0, receives = 0, fetches = 0, adds = 0, writes = 0, reads = 0;
  };

  // The peer constructs its own at the same time.
  CheckedStream(Endpoint& endpoint, int peer_rank);

  // Starts what there is room for, and checks what has ended.
  void step();
  // Both sides wait for the rest, and compare their counts.
  void finish();
  [[nodiscard]] const Counts& counts() const { return done_; }

 private:
  static constexpr size_t depth = 4;

  // An operation's context.
  struct Slot {
    bool busy = false;
    uint64_t number = 0;
    Bytes buffer;
  };
  // What the peer may change.
  struct Window {
    uint64_t fetched = 0, added = 0;
    std::array<uint8_t, 100'000> bytes{};
  };

  [[nodiscard]] std::span<const uint8_t> message(uint64_t number) const;
  [[nodiscard]] std::span<const uint8_t> written(uint64_t number) const;
  template <class Call>
  bool start(Slot& slot, uint64_t& started, Call call);
  void start_transmits();
  void start_receives();
  void take_completions();
  void check(Slot& slot, const Completion& completion);

  Endpoint& endpoint_;
  const int peer_rank_;
  const Bytes source_;  // each message and write is a slice of it
  std::unique_ptr<Window> window_;
  Region region_;
  fi_addr_t peer_;
  Target target_;
  Counts started_, done_;
  std::array<Slot, depth> sends_, receives_;
  Slot fetch_, add_, write_, read_;
};

}  // namespace pinion::test
