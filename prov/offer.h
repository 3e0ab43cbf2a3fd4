// Constants: the capability bits, operation flags and sizes that Pinion offers.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>

namespace pinion {

inline constexpr const char* provider_name = "pinion";

inline constexpr uint64_t message_caps = FI_MSG | FI_TAGGED;
inline constexpr uint64_t memory_caps = FI_RMA | FI_ATOMIC;
inline constexpr uint64_t message_modifiers = FI_SEND | FI_RECV;
inline constexpr uint64_t memory_modifiers = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
inline constexpr uint64_t transmit_caps =
    message_caps | memory_caps | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX | FI_HMEM;
inline constexpr uint64_t receive_caps = message_caps | memory_caps | FI_RECV | FI_REMOTE_READ |
                                         FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE |
                                         FI_SOURCE_ERR | FI_RMA_EVENT | FI_HMEM;
inline constexpr uint64_t domain_caps = FI_LOCAL_COMM | FI_REMOTE_COMM;
inline constexpr uint64_t all_caps = transmit_caps | receive_caps | domain_caps;

// A primary capability without a modifier stands for all of its modifiers.
constexpr uint64_t with_implied_modifiers(uint64_t caps) noexcept {
  if ((caps & message_caps) != 0 && (caps & message_modifiers) == 0) caps |= message_modifiers;
  if ((caps & memory_caps) != 0 && (caps & memory_modifiers) == 0) caps |= memory_modifiers;
  return caps;
}

inline constexpr uint64_t completion_levels =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
// The flags that an endpoint may have as defaults.
inline constexpr uint64_t transmit_op_flags = FI_COMPLETION | FI_INJECT | completion_levels;
inline constexpr uint64_t receive_op_flags = FI_COMPLETION | FI_MULTI_RECV;

inline constexpr size_t max_connection_data_bytes = 256;
inline constexpr size_t max_error_data_bytes = 512;
inline constexpr size_t default_min_multi_receive_bytes = 64;

}  // namespace pinion
