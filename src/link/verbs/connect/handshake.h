// The private data of rdma_cm's request, reply and rejection. docs/verbs-link.md has the layout.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/address.h"
#include "link/link.h"

namespace pinion::verbs {

enum class Purpose : uint8_t {
  messages = 1,  // begins a session
  resume,        // takes over from a connection for packets that has broken
  replace,       // the same for one that may still work, so the peer accepts only while it polls
  rma,           // a lane for the application's RMA
  stripe,        // a lane for reads of large messages
  knock,         // never reaches a listener
};

// In Hello::features: the sender has FI_RMA_EVENT. Unlike a feature, it needs no agreement.
inline constexpr uint8_t counts_rma = 0x80;

// Sent by both sides.
struct Hello {
  Purpose purpose = Purpose::messages;
  uint16_t context = 0;          // of a scalable endpoint
  Address name;                  // where the sender listens
  uint32_t incarnation = 0;      // random for each link
  uint64_t scratch_address = 0;  // of eight bytes that peers may read and write
  uint32_t scratch_key = 0;
  uint16_t packet_bytes = 0;  // the largest packet that the sender accepts
  uint8_t features = offered_features;
  uint8_t rail = 0;     // the sender's end of this connection
  uint32_t serial = 0;  // of this attempt, rising within an incarnation
  // In a request for messages: the receiver's serial of a request that the sender has accepted and not seen
  // confirmed, or 0. In any other: the sender's serial of the connection that began the session.
  uint32_t related = 0;

  friend bool operator==(const Hello&, const Hello&) = default;
};

// Serials wrap round.
inline bool is_later(uint32_t serial, uint32_t other) noexcept {
  return static_cast<int32_t>(serial - other) > 0;
}

enum class Refusal : uint8_t { crossed = 1, busy, version, malformed, no_connection, not_polling };

std::array<std::byte, 56> encode(const Hello& hello) noexcept;
std::array<std::byte, 5> encode(Refusal refusal) noexcept;

// Returns what is wrong with `data`, if anything. rdma_cm pads it, so it may be longer than what was sent.
[[nodiscard]] std::optional<Refusal> decode_hello(std::span<const std::byte> data, Hello& hello) noexcept;
// Empty if the rejection did not come from Pinion.
[[nodiscard]] std::optional<Refusal> decode_refusal(std::span<const std::byte> data) noexcept;

const char* describe(Refusal refusal) noexcept;

}  // namespace pinion::verbs
