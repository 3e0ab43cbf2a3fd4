// A channel: a session for packets and rendezvous reads, and lanes for application RMA and for further rails.
#pragma once

#include <list>

#include "link/verbs/session/lane.h"

namespace pinion::verbs {

class VerbsChannel final : public Channel {
 public:
  // `task` is scheduled whenever advance has something to do.
  VerbsChannel(LinkContext& context, const Address& peer, Task& task) noexcept
      : Channel(LinkKind::verbs, peer), context_(context), task_(task) {}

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
  [[nodiscard]] uint32_t activity() const noexcept override;
  [[nodiscard]] bool is_replaceable() const noexcept override;
  void close() noexcept override;
  void abort() noexcept override;
  [[nodiscard]] bool has_unsent() const noexcept override;

  // Throws bad_alloc.
  void dial();
  [[nodiscard]] bool can_open() const noexcept { return state_ == State::dialling; }
  // Reports on_opened.
  void open(Session& session) noexcept;
  // Its session is about to be destroyed.
  void detach() noexcept;

  // For its first connection, or for a lane.
  [[nodiscard]] bool is_dialling(const Connection& connection) const noexcept;
  // Throws bad_alloc.
  void on_dialled(const Connection& connection);
  void on_dial_failed(const Connection& connection, Failure failure) noexcept;

  // Takes the next steps of its lanes, and of closing. True once only on_closed is left.
  [[nodiscard]] bool advance(uint64_t now) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept;
  [[nodiscard]] Failure failure() const noexcept { return failure_; }

 private:
  enum class State : uint8_t { dialling, open, flushing, ending };

  [[nodiscard]] bool is_open() const noexcept { return state_ == State::open && !session_->has_ended(); }
  void end(Failure failure) noexcept;
  [[nodiscard]] bool has_flushed(uint64_t now) const noexcept;
  // Null if there is no memory for it.
  [[nodiscard]] Lane* lane_for(Purpose purpose, uint8_t peer_rail) noexcept;
  ssize_t start_rma(const Transfer& transfer) noexcept;

  Session* session_ = nullptr;
  LinkContext& context_;
  Task& task_;
  State state_ = State::dialling;
  bool closed_by_owner_ = false;
  PendingDial dial_{nullptr, {&context_.connector}};
  std::list<Lane> lanes_;
  Failure failure_;
  uint64_t closed_ns_ = 0;
};

}  // namespace pinion::verbs
