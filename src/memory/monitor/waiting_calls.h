// Learns what a userfaultfd event will say while the thread that caused it is still held. Reading the event
// would let that thread go.
#pragma once

namespace pinion {

// Publishes what the system calls in which threads are blocked do to memory. If none does anything, or /proc
// will not tell, publishes all addresses. Allocates nothing.
void publish_waiting_calls() noexcept;

}  // namespace pinion
