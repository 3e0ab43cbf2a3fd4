// The arithmetic of remote atomics, done with the CPU's atomic instructions.
#pragma once

#include <rdma/fi_domain.h>

#include <cstddef>
#include <cstdint>

namespace pinion {

enum class AtomicForm : uint8_t { base, fetch, compare };

constexpr bool is_comparison(fi_op op) noexcept { return op >= FI_CSWAP && op <= FI_MSWAP; }

// How many arrays travel with the operation: none, operands, or operands and compares.
constexpr size_t atomic_arrays(fi_op op) noexcept {
  if (op == FI_ATOMIC_READ) return 0;
  return is_comparison(op) ? 2 : 1;
}

// 0 for an unknown type.
size_t atomic_element_bytes(fi_datatype datatype) noexcept;
bool atomic_supported(fi_datatype datatype, fi_op op, AtomicForm form) noexcept;
// Applies a supported operation to each element. No buffer need be aligned; `results` may be null.
void apply_atomic(fi_datatype datatype, fi_op op, size_t count, std::byte* target, const std::byte* operands,
                  const std::byte* compares, std::byte* results) noexcept;
// Call if a fault may have ended that call.
void end_interrupted_atomic() noexcept;

}  // namespace pinion
