// Serves the reads, writes and atomics that peers send as packets, after checking each key, range and right.
#pragma once

#include <optional>

#include "engine/completion/member.h"
#include "engine/transfer/sinks.h"
#include "engine/transfer/sources.h"

namespace pinion {

class RmaTarget final : private TransferClient {
 public:
  RmaTarget(const RegionTable& regions, Outbox& outbox, Sources& sources, Sinks& sinks) noexcept
      : regions_(regions), outbox_(outbox), sources_(sources), sinks_(sinks) {}

  // Packets.
  bool on_write(Peer& peer, const wire::Write& header, wire::Bytes payload) noexcept;
  bool on_write_announce(Peer& peer, const wire::WriteAnnounce& header) noexcept;
  bool on_read(Peer& peer, const wire::Access& header) noexcept;
  bool on_atomic(Peer& peer, const wire::Atomic& header, wire::Bytes payload) noexcept;
  bool on_key_query(Peer& peer, const wire::Amount& header) noexcept;
  // The adapter has done an access that is to be counted, or that has CQ data.
  bool on_accessed(Peer& peer, const wire::Accessed& header) noexcept;
  // A fence asks whether every earlier packet has been handled.
  bool on_flush(Peer& peer, const wire::Prefix& /*header*/) noexcept {
    outbox_.send_control(peer, wire::Prefix{wire::Kind::flushed});
    return true;
  }
  // From now on no key is valid.
  void deny_all() noexcept { denies_all_ = true; }

 private:
  // Memory of ours that a peer may use.
  struct Range {
    const Region* region;  // may be null if there are no bytes
    std::byte* start;
    size_t length;

    [[nodiscard]] MemoryKind kind() const noexcept {
      return region != nullptr ? region->kind : MemoryKind::host;
    }
    [[nodiscard]] Buffers buffers() const noexcept { return {start, length, kind()}; }
  };

  static constexpr unsigned recent_region_bits = 8;

  [[nodiscard]] const Region* find_region(uint64_t key) noexcept;
  [[nodiscard]] std::optional<Range> authorise(const wire::Window& window, Access access) noexcept;
  void answer_at_once(Peer& peer, uint64_t sink, const Range& range) noexcept;
  static void report_write(const Peer& peer, const Range& range, uint8_t wire_flags, uint64_t data) noexcept;
  static void report_data(const Peer& peer, uint64_t flags, const Range& range, uint64_t data) noexcept;
  void on_transfer_end(const Transfer& transfer, Failure failure) noexcept override;

  bool denies_all_ = false;
  const RegionTable& regions_;
  Outbox& outbox_;
  Sources& sources_;
  Sinks& sinks_;
  std::array<uint64_t, 1U << recent_region_bits> recent_regions_{};  // their own keys, by chosen key
};

}  // namespace pinion
