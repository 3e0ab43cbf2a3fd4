// What distinguishes one fake adapter from another.
#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>

namespace pinion::sim {

inline constexpr const char* device_name = "sim0";  // of a node's first device; then sim1 and so on

// The defaults resemble a ConnectX adapter under the mlx5 driver.
struct Profile {
  const char* name = "mlx5_like";
  bool has_srq = true;
  uint32_t max_inline_bytes = 828;
  int max_sge = 30;
  int max_sge_rd = 30;
  int max_cqe = 4'194'303;
  int max_queue_depth = 32'768;
  int max_queue_pairs = 131'072;
  int read_depth = 16;
  uint32_t max_message_bytes = 1U << 30;
  uint8_t min_ack_timeout = 16;  // firmware raises smaller exponents to this
  // The adapter reports neither of these, as with a translation table that runs out.
  size_t max_keys = SIZE_MAX;
  size_t max_pinned_bytes = SIZE_MAX;
  unsigned gigabits = 0;                // a second, each way; with 0, transfers take no time
  uint64_t queue_pair_creation_ns = 0;  // the firmware makes one at a time, and the caller waits
  int max_backlog = 1024;               // the kernel's
  bool is_infiniband = false;           // RoCE asks no subnet manager
  int error_when_full = ENOMEM;         // of queue pairs
};

inline constexpr Profile mlx5_like{};

inline constexpr Profile infiniband{.name = "infiniband", .is_infiniband = true};

// Resembles an Intel E810.
inline constexpr Profile no_srq{.name = "no_srq",
                                .has_srq = false,
                                .max_inline_bytes = 101,
                                .max_sge = 13,
                                .max_sge_rd = 13,
                                .max_cqe = 1'048'574,
                                .max_queue_depth = 4063,
                                .read_depth = 127,
                                .min_ack_timeout = 0,
                                .error_when_full = EOVERFLOW};

// No real adapter is this poor in every way at once.
inline constexpr Profile frugal{.name = "frugal",
                                .max_inline_bytes = 0,
                                .max_sge = 2,
                                .max_sge_rd = 1,
                                .max_cqe = 1023,
                                .max_queue_depth = 256,
                                .read_depth = 1,
                                .max_message_bytes = 128 << 10,
                                .min_ack_timeout = 0};

}  // namespace pinion::sim
