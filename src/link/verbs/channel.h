// A channel: one lane for packets and rendezvous reads, and one for application RMA, made on first use.
#pragma once

#include <memory>

#include "link/verbs/lane.h"

namespace pinion::verbs {

class VerbsChannel final : public Channel {
 public:
  // `chore` is scheduled whenever advance has something to do.
  VerbsChannel(Resources& resources, const Address& peer, Chore& chore) noexcept
      : Channel(LinkKind::verbs, peer), resources_(resources), chore_(chore) {}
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
  void probe() noexcept override;
  void close() noexcept override;

  // Throws bad_alloc.
  void dial();
  [[nodiscard]] bool can_open() const noexcept { return state_ == State::dialling; }
  // Reports on_opened.
  void open(Lane& messages) noexcept;
  // Throws bad_alloc.
  void on_dialled();
  void on_dial_failed(Failure failure) noexcept;
  void end(Failure failure) noexcept;
  // Reports what has finished on one of its lanes.
  void report(Lane& lane, uint32_t confirmed) noexcept;
  // Its lane for messages is about to be destroyed.
  void detach() noexcept;
  // Takes the next steps of closing. True once only on_closed is left.
  [[nodiscard]] bool advance(uint64_t now) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept {
    return state_ >= State::flushing || (rma_ && !rma_->is_live());
  }
  [[nodiscard]] Failure failure() const noexcept { return failure_; }
  [[nodiscard]] bool has_unsent() const noexcept;

 private:
  enum class State : uint8_t { dialling, open, flushing, ending };

  // channel.cc
  void abandon_dial() noexcept;
  void advance_rma(uint64_t now) noexcept;
  void finish_work(Lane& lane, Work& work, int error) noexcept;

  // channel_transfers.cc
  int prepare_rma() noexcept;
  int pin_piece(const Lane& lane, const iovec& piece, Access access, bool whole, const Pin* hint,
                Pin& pin) noexcept;
  ssize_t pin_pieces(Lane& lane, Work& work, std::span<const iovec> local, Access access, bool whole,
                     const Pin* hint, Pieces& pieces) noexcept;
  ssize_t start_pinned(Lane& lane, std::span<const iovec> local, Access access, RemoteBuffer remote,
                       bool whole, const Pin* hint, uint64_t token) noexcept;
  ssize_t start_rma(std::span<const iovec> local, Access access, RemoteBuffer remote, bool whole,
                    const Pin* hint, uint64_t token) noexcept;
  ssize_t start_copied(std::span<const iovec> local, size_t bytes, Access access, RemoteBuffer remote,
                       uint64_t token) noexcept;
  [[nodiscard]] Buffer buffer_of(const Work& work) const noexcept {
    return resources_.sends.buffers()[work.buffer];
  }

  SendQueue* sends_ = nullptr;  // of `messages_`, while the channel is open
  Resources& resources_;
  Chore& chore_;
  State state_ = State::dialling;
  bool closed_by_owner_ = false;
  Lane* messages_ = nullptr;
  Connection* dial_ = nullptr;  // for messages until the channel opens, then for RMA
  std::unique_ptr<Lane> rma_;
  Failure failure_;
  uint64_t flush_due_ns_ = 0;
  uint64_t next_probe_ns_ = 0;
  int rma_error_ = 0;  // of the last dial for RMA, given to callers until `rma_retry_ns_`
  uint64_t rma_retry_ns_ = 0;
  size_t copy_run_bytes_ = 0;            // to be copied before pinning is tried again
  const Lane* awaiting_pins_ = nullptr;  // its next transfer waits for an earlier one to release its pins
};

}  // namespace pinion::verbs
