// Turns the end of an operation into a queue entry and a count. A success writes an entry only if the
// operation's flags have FI_COMPLETION; a failure always does.
#pragma once

#include "engine/completion/bindings.h"
#include "engine/peer/peer.h"

namespace pinion {

class Completions {
 public:
  explicit Completions(const Bindings& bindings) noexcept : bindings_(bindings) {}

  void bind(Counter* Bindings::*role, Counter& counter) noexcept { bindings_.*role = &counter; }
  // From now on, nothing is reported.
  void unbind() noexcept { bindings_ = {}; }
  // Or nothing but receives.
  void unbind_all_but_receives() noexcept {
    bindings_ = {.receive_queue = bindings_.receive_queue,
                 .receives = bindings_.receives,
                 .receive_flags = bindings_.receive_flags};
  }
  [[nodiscard]] bool reports_receive(uint64_t flags) const noexcept {
    return ((flags | bindings_.receive_flags) & FI_COMPLETION) != 0;
  }
  [[nodiscard]] PeerObserver* observer() const noexcept { return bindings_.observer; }
  // So many entries are unread that new transmits should wait.
  [[nodiscard]] bool is_backlogged() const noexcept {
    return bindings_.transmit_queue != nullptr && bindings_.transmit_queue->backlogged();
  }

  [[nodiscard]] bool has_many_unread() const noexcept {
    return bindings_.receive_queue != nullptr && bindings_.receive_queue->backlogged();
  }

  // A send that needed no request.
  [[gnu::always_inline]] void sent(const SendOperation& send) const noexcept {
    succeed(bindings_.transmit_queue, bindings_.sends, send.flags,
            {send.context, FI_SEND | (send.flags & (FI_MSG | FI_TAGGED)), send.length, nullptr, 0, 0,
             FI_ADDR_NOTAVAIL});
  }
  void transmit_ended(const Transmit& transmit, Failure failure) const noexcept;

  [[gnu::always_inline]] void received(uint64_t flags, const Completion& completion,
                                       const Peer& from) const noexcept {
    flags |= bindings_.receive_flags;
    if (completion.source == FI_ADDR_NOTAVAIL) [[unlikely]]
      return received_from_stranger(flags, completion, from, bindings_.receives);
    succeed(bindings_.receive_queue, bindings_.receives, flags, completion);
  }
  void receive_failed(const Completion& completion, const Peer* peer, Failure failure,
                      size_t overflow_bytes) const noexcept {
    fail(bindings_.receive_queue, bindings_.receives, completion, peer, failure, overflow_bytes);
  }
  // An entry of the receive queue that is not counted, and that no flag suppresses: the answer to a peek, the
  // release of a multi-receive buffer, or remote CQ data.
  void notify(const Completion& completion, Failure failure = {}) const noexcept;
  void notify(const Completion& completion, const Peer& from) const noexcept {
    completion.source == FI_ADDR_NOTAVAIL ? received_from_stranger(FI_COMPLETION, completion, from, nullptr)
                                          : notify(completion);
  }

  // A peer has accessed a region.
  void count_remote_access(bool read) const noexcept {
    if (Counter* counter = read ? bindings_.remote_reads : bindings_.remote_writes) counter->add(1);
  }

 private:
  [[gnu::always_inline]] static void succeed(CompletionQueue* const& queue, Counter* const& counter,
                                             uint64_t flags, const Completion& completion) noexcept {
    if ((flags & FI_COMPLETION) != 0 && queue != nullptr) queue->push(completion);
    if (counter != nullptr) counter->add(1);
  }
  // By value, so that the usual course need not build the completion in memory.
  void received_from_stranger(uint64_t flags, Completion completion, const Peer& from,
                              Counter* counter) const noexcept;
  static void fail(CompletionQueue* queue, Counter* counter, const Completion& completion, const Peer* peer,
                   Failure failure, size_t overflow_bytes) noexcept;

  Bindings bindings_;
};

}  // namespace pinion
