#include "engine/completion/completions.h"

#include <string>

namespace pinion {

void Completions::transmit_ended(const Transmit& transmit, Failure failure) const noexcept {
  uint64_t flags = transmit.flags & (FI_READ | FI_WRITE);
  Counter* counter = flags == FI_READ ? bindings_.reads : bindings_.writes;
  if (transmit.kind == RequestKind::send) {
    flags = FI_SEND | (transmit.flags & (FI_MSG | FI_TAGGED));
    counter = bindings_.sends;
  } else {
    flags |= transmit.kind == RequestKind::atomic ? FI_ATOMIC : FI_RMA;
  }
  const Completion completion{transmit.context, flags, transmit.length, nullptr, 0, 0, FI_ADDR_NOTAVAIL};
  if (failure.error == 0) [[likely]]
    return succeed(bindings_.transmit_queue, counter, transmit.flags, completion);
  fail(bindings_.transmit_queue, counter, completion, transmit.peer, failure, 0);
}

void Completions::notify(const Completion& completion, Failure failure) const noexcept {
  if (failure.error == 0) return succeed(bindings_.receive_queue, nullptr, FI_COMPLETION, completion);
  fail(bindings_.receive_queue, nullptr, completion, nullptr, failure, 0);
}

// Under FI_SOURCE_ERR its entry is an error that carries the address, though the operation has succeeded.
void Completions::received_from_stranger(uint64_t flags, Completion completion, const Peer& from,
                                         Counter* counter) const noexcept {
  const bool is_error =
      bindings_.source_errors && (flags & FI_COMPLETION) != 0 && bindings_.receive_queue != nullptr;
  if (is_error)
    bindings_.receive_queue->push_unknown_source(completion, from.identity->source->identity->address);
  succeed(bindings_.receive_queue, counter, is_error ? 0 : flags, completion);
}

void Completions::fail(CompletionQueue* queue, Counter* counter, const Completion& completion,
                       const Peer* peer, Failure failure, size_t overflow_bytes) noexcept {
  std::string text;
  if (queue != nullptr && peer != nullptr && !failure.reason.empty()) {
    const fi_addr_t index = peer->identity->source->identity->index;
    // Without memory, the entry goes without the peer's name.
    try_allocating([&] {
      text = "peer " + peer->identity->address.text() +
             (index != FI_ADDR_NOTAVAIL ? " (fi_addr " + std::to_string(index) + "): " : ": ") +
             std::string(failure.reason);
    });
  }
  if (queue != nullptr)
    queue->push_error(completion, failure.error, overflow_bytes, text.empty() ? failure.reason : text);
  if (counter != nullptr) counter->add_errors(1);
}

}  // namespace pinion
