// The state machine of each kind of request. docs/protocol.md draws them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "observe/stats.h"
#include "observe/trace.h"

namespace pinion {

inline constexpr size_t request_state_count = static_cast<size_t>(RequestState::failed) + 1;

// For each kind and state, a bit for each state that may follow. Any live state may also fail.
inline constexpr auto request_steps = [] {
  using enum RequestState;
  std::array<std::array<uint16_t, request_state_count>, request_kind_count> table{};
  RequestKind kind{};
  const auto from = [&](RequestState state, std::initializer_list<RequestState> next_states) {
    uint16_t& bits = table[static_cast<size_t>(kind)][static_cast<size_t>(state)];
    bits |= 1U << static_cast<unsigned>(failed);
    for (const RequestState next : next_states) bits |= 1U << static_cast<unsigned>(next);
  };

  kind = RequestKind::receive;
  from(posted, {assembling, transferring, done});
  from(assembling, {done});
  from(transferring, {done});

  kind = RequestKind::send;
  from(fenced, {queued});
  from(queued, {sending, awaiting_ack, awaiting_adapter, transferring, done});
  from(sending, {awaiting_ack, awaiting_adapter, done});
  from(awaiting_ack, {done});
  from(awaiting_adapter, {done});
  from(transferring, {awaiting_ack, done});

  for (const RequestKind rma : {RequestKind::write, RequestKind::read}) {
    kind = rma;
    from(fenced, {queued});
    from(queued, {sending, awaiting_adapter, transferring});
    from(sending, {awaiting_adapter});
    from(awaiting_adapter, {queued, done});
    from(transferring, {done});
  }
  kind = RequestKind::write;
  from(queued, {awaiting_reply});
  from(awaiting_reply, {done});

  kind = RequestKind::atomic;
  from(fenced, {queued});
  from(queued, {sending, awaiting_reply});
  from(sending, {awaiting_reply});
  from(awaiting_reply, {done});

  kind = RequestKind::source;
  from(announced, {offering, copying, done});
  from(offering, {copying, awaiting_done});
  from(copying, {awaiting_done});
  from(awaiting_done, {copying, done});

  kind = RequestKind::sink;
  from(reading, {copying, done});
  from(copying, {done});
  return table;
}();

constexpr bool may_step(RequestKind kind, RequestState from, RequestState to) noexcept {
  return (request_steps[static_cast<size_t>(kind)][static_cast<size_t>(from)] >> static_cast<unsigned>(to) &
          1U) != 0;
}

}  // namespace pinion
