// A channel: a queue pair for packets and rendezvous reads, and one for application RMA, made on first use.
#pragma once

#include <memory>

#include "link/verbs/session/connected_qp.h"

namespace pinion::verbs {

class VerbsChannel final : public Channel {
 public:
  // `task` is scheduled whenever advance has something to do.
  VerbsChannel(LinkContext& context, const Address& peer, Task& task) noexcept
      : Channel(LinkKind::verbs, peer), context_(context), task_(task) {}
  ~VerbsChannel();
  VerbsChannel(const VerbsChannel&) = delete;
  VerbsChannel& operator=(const VerbsChannel&) = delete;

  [[nodiscard]] std::byte* reserve(size_t bytes) noexcept override;
  void commit(size_t bytes, CommitOptions options) noexcept override;
  [[nodiscard]] bool expose(const void* address, size_t length, bool speculative, const Pin* hint,
                            Exposure& exposure) noexcept override;
  void withdraw(const Exposure& exposure) noexcept override;
  [[nodiscard]] ssize_t read(void* into, size_t length, RemoteBuffer from, const Pin* hint,
                             uint64_t token) noexcept override;
  [[nodiscard]] ssize_t rma_write(std::span<const iovec> from, RemoteBuffer to, bool whole, const Pin* hint,
                                  uint64_t token) noexcept override;
  [[nodiscard]] ssize_t rma_read(std::span<const iovec> into, RemoteBuffer from, const Pin* hint,
                                 uint64_t token) noexcept override;
  void wake_peer() noexcept override;
  void probe() noexcept override;
  void close() noexcept override;
  void abort() noexcept override;

  // Throws bad_alloc.
  void dial();
  [[nodiscard]] bool can_open() const noexcept { return state_ == State::dialling; }
  [[nodiscard]] bool is_dialling(const Connection& connection) const noexcept { return dial_ == &connection; }
  // Reports on_opened.
  void open(ConnectedQp& messages) noexcept;
  // Throws bad_alloc.
  void on_dialled();
  void on_dial_failed(Failure failure) noexcept;
  void end(Failure failure) noexcept;
  // Its queue pair for messages is about to be destroyed.
  void detach() noexcept;
  // Takes the next steps of closing. True once only on_closed is left.
  [[nodiscard]] bool advance(uint64_t now) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept {
    return state_ >= State::flushing || (rma_ && !rma_->is_live());
  }
  [[nodiscard]] Failure failure() const noexcept { return failure_; }
  [[nodiscard]] bool has_unsent() const noexcept override;

 private:
  enum class State : uint8_t { dialling, open, flushing, ending };

  void abandon_dial() noexcept;
  void advance_rma(uint64_t now) noexcept;
  // 0 once the queue pair for RMA is ready.
  int prepare_rma() noexcept;
  ssize_t start_rma(const Transfer& transfer) noexcept;

  SendQueue* sends_ = nullptr;  // of `messages_`, while the channel is open
  LinkContext& context_;
  Task& task_;
  State state_ = State::dialling;
  bool closed_by_owner_ = false;
  ConnectedQp* messages_ = nullptr;
  Connection* dial_ = nullptr;  // for messages until the channel opens, then for RMA
  std::unique_ptr<ConnectedQp> rma_;
  Failure failure_;
  uint64_t flush_due_ns_ = 0;  // when closing stops waiting for packets to leave
  uint64_t next_probe_ns_ = 0;
  int rma_error_ = 0;  // of the last dial for RMA, given to callers until `rma_retry_ns_`
  uint64_t rma_retry_ns_ = 0;
};

}  // namespace pinion::verbs
