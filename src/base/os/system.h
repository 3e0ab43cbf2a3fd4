// Time, chance and the machine's identity. The simulator replaces all of them, so nothing else reads a
// clock or a random source.
#pragma once

#include <cstdint>
#include <string>

namespace pinion {

inline constexpr uint64_t millisecond_ns = 1'000'000;
inline constexpr uint64_t second_ns = 1'000'000'000;

// Monotonic, a few milliseconds coarse, and free of system calls.
uint64_t now_ns() noexcept;
// The same clock, exact and a little dearer.
uint64_t precise_now_ns() noexcept;
// One step of a bounded wait during teardown: lets other threads and processes run.
void pause_briefly() noexcept;
uint64_t random_u64() noexcept;
std::string host_name();
// The text of a positive FI_E code or errno.
const char* error_text(int code) noexcept;

}  // namespace pinion
