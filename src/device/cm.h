// librdmacm, for queue pairs that the caller owns. Calls return 0 or a positive errno.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/address.h"
#include "device/descriptors.h"
#include "device/handles.h"

namespace pinion {

// The most that a connection request carries.
inline constexpr size_t private_data_bytes = 56;
// The status of a rejection when nothing listens on the port.
inline constexpr int reject_no_listener = 8;

// As this side sees them.
struct ReadDepths {
  uint8_t issued = 0;
  uint8_t served = 0;
};

// A copy of an event that has been acknowledged, so its id may be destroyed.
struct CmEvent {
  rdma_cm_event_type type;
  int status;
  rdma_cm_id* id;
  const rdma_cm_id* listener;  // of a request
  ReadDepths offered;
  std::array<std::byte, private_data_bytes> data;
  size_t data_bytes;

  [[nodiscard]] std::span<const std::byte> private_data() const noexcept { return {data.data(), data_bytes}; }
};

struct PathSettings {
  ReadDepths reads;
  uint8_t ack_timeout;  // 4.096 us times two to this power
  uint8_t rnr_timer;    // in the encoding of ibv_modify_qp(3)
  // Without these, the path that rdma_cm found decides.
  std::optional<uint8_t> tos{};
  std::optional<uint8_t> service_level{};
};

// The longest timeout whose retries all fit in `timeout_ns`.
uint8_t ack_timeout_for(uint64_t timeout_ns) noexcept;

class CmChannel {
 public:
  // Throws Error.
  explicit CmChannel(std::optional<uint8_t> tos);

  [[nodiscard]] std::optional<uint8_t> tos() const noexcept { return tos_; }
  // For later dials.
  void set_tos(uint8_t tos) noexcept { tos_ = tos; }
  [[nodiscard]] int fd() const noexcept { return channel_->fd; }
  [[nodiscard]] std::optional<CmEvent> next_event() noexcept;
  // Port 0 is replaced by a free one. Throws Error.
  [[nodiscard]] CmIdHandle listen(Address& name);
  [[nodiscard]] int resolve_address(const Address& from, const Address& to, void* context,
                                    CmIdHandle& id) noexcept;

 private:
  int create_id(void* context, CmIdHandle& id) noexcept;

  CmChannelHandle channel_;
  KeptFromChildren kept_;
  std::optional<uint8_t> tos_;
};

[[nodiscard]] int resolve_route(rdma_cm_id& id) noexcept;
[[nodiscard]] int send_request(rdma_cm_id& id, ibv_qp& qp, ReadDepths reads,
                               std::span<const std::byte> data) noexcept;
// A request without a queue pair, for a port where nobody can listen.
[[nodiscard]] int send_knock(rdma_cm_id& id) noexcept;
// Both make the queue pair ready to send before the peer hears of it.
[[nodiscard]] int send_acceptance(rdma_cm_id& id, ibv_qp& qp, const PathSettings& path,
                                  std::span<const std::byte> data) noexcept;
[[nodiscard]] int send_confirmation(rdma_cm_id& id, ibv_qp& qp, const PathSettings& path) noexcept;
void send_rejection(rdma_cm_id& id, std::span<const std::byte> data) noexcept;
void send_disconnection(rdma_cm_id& id) noexcept;
// Flushes every request of the queue pair.
void move_to_error(ibv_qp& qp) noexcept;

}  // namespace pinion
