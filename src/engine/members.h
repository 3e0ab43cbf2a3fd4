// The endpoints that one engine serves, and their inboxes and statistics.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <unordered_map>

#include "engine/receive/inbox.h"

namespace pinion {

class Members {
 public:
  // `stats` are the engine's. The references need not be constructed yet.
  Members(const Bindings& bindings, EndpointStats& stats, Receiver& receiver, ReceivePool& receives,
          SlabHeap& heap) noexcept
      : own_{Completions(bindings), &stats, &inbox_, &receiver}, inbox_(own_, receives, heap), heap_(heap) {}

  // The endpoint that the engine was made for. Where there is none, it stands for nobody, and reports
  // nothing.
  [[nodiscard]] Member& own() noexcept { return own_; }
  [[nodiscard]] const Member& own() const noexcept { return own_; }

  // Both throw bad_alloc. One that only transmits uses the engine's peers, and is counted with them.
  Member& add_transmitter(const Bindings& bindings);
  // With no `shared` inbox, it gets one of its own.
  Member& add_connected(const Bindings& bindings, Inbox* shared);
  void remove(Member& member) noexcept;

  void for_each(auto visit) noexcept {
    visit(own_);
    for (Member& transmitter : transmitters_) visit(transmitter);
    for (const auto& entry : connected_) visit(entry.second->member);
  }

  // Adds what the connected endpoints have counted to the engine's statistics.
  void publish() const noexcept;
  // Fills in the rest of a connected endpoint's statistics, apart from its live requests.
  void complete_stats(const Member& member) const noexcept;
  void trim() noexcept;

 private:
  struct Connected {
    Member member;
    EndpointStats stats;
    mutable std::array<TrafficStats, link_kind_count> published_traffic;
    mutable Stat published_messages;
    std::optional<Inbox> inbox;
  };

  void publish(const Connected& connected) const noexcept;

  Member own_;
  Inbox inbox_;
  SlabHeap& heap_;
  std::list<Member> transmitters_;
  std::unordered_map<const Member*, std::unique_ptr<Connected>> connected_;
};

}  // namespace pinion
