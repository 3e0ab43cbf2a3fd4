// A connected queue pair, from when the endpoint's thread learns of it until it has been retired.
#pragma once

#include <vector>

#include "link/verbs/resources.h"

namespace pinion::verbs {

class Lane {
 public:
  struct HeldPacket {
    uint32_t slot;
    uint32_t bytes;
  };

  // Takes over the connection. `chore` is scheduled whenever the lane changes. Throws bad_alloc.
  Lane(Resources& resources, Connection& connection, Chore& chore);
  // Destroys the queue pair, and only then releases buffers and pins.
  ~Lane();
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  [[nodiscard]] Connection& connection() const noexcept { return connection_; }
  [[nodiscard]] bool is_live() const noexcept { return stage_ == Stage::live; }
  [[nodiscard]] bool is_established() const noexcept { return established_; }
  [[nodiscard]] Failure failure() const noexcept { return failure_; }

  void on_news(const News& news) noexcept;
  // Keeps a packet that came before the lane could be opened.
  void hold(HeldPacket packet) noexcept;
  [[nodiscard]] bool holds_packets() const noexcept { return !held_.empty(); }
  [[nodiscard]] std::vector<HeldPacket> take_held() noexcept { return std::exchange(held_, {}); }
  // The buffer of a receive that has completed is no longer needed.
  void recycle(uint32_t slot) noexcept {
    if (shares_receives_) [[likely]]
      return resources_.receives.recycle(slot);
    recycle_own(slot);
  }
  void on_failed_request(ibv_wc_status status) noexcept;
  void on_marker() noexcept;

  // Begins to retire. The first cause is the one that is kept.
  void retire(Failure failure) noexcept;
  // Takes the next steps of retirement, and returns true once the lane may be destroyed.
  [[nodiscard]] bool advance(uint64_t now) noexcept;

  SendQueue sends;
  VerbsChannel* channel = nullptr;   // from when it is opened
  VerbsChannel* reported = nullptr;  // the same, for as long as its listener wants to hear

 private:
  enum class Stage : uint8_t { live, awaiting_last_receive, marking, awaiting_marker, drained };

  void recycle_own(uint32_t slot) noexcept;

  Resources& resources_;
  Connection& connection_;
  Chore& chore_;
  const bool shares_receives_;
  Stage stage_ = Stage::live;
  bool established_ = false;
  bool last_receive_;
  uint64_t due_ns_ = 0;
  Failure failure_;
  ReceiveSlots slots_;
  size_t idle_slots_ = 0;  // those that will not be posted again
  std::vector<HeldPacket> held_;
};

}  // namespace pinion::verbs
