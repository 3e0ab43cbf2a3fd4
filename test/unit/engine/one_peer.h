// What a test of one component needs: a peer on a channel that only records, and the components below most
// others.
#pragma once

#include <gtest/gtest.h>
#include <rdma/fi_errno.h>

#include <deque>
#include <map>

#include "engine/flow/flow_control.h"
#include "engine/peer/peer_table.h"
#include "engine/receive/inbox.h"
#include "engine/transfer/sinks.h"
#include "engine/transfer/sources.h"

namespace pinion::test {

class RecordingChannel final : public Channel {
 public:
  struct Access {
    size_t length;
    uint64_t token;
  };

  RecordingChannel() : Channel(LinkKind::local, {}) {}

  std::byte* reserve(size_t bytes) noexcept override {
    return packets.size() < room ? packets.emplace_back(bytes).data() : nullptr;
  }
  void commit(size_t /*bytes*/, CommitOptions /*options*/) noexcept override {}
  bool expose(const void* /*address*/, size_t length, bool /*speculative*/, const Pin* /*hint*/,
              Exposure& exposure) noexcept override {
    exposure = {std::min(length, pinnable_bytes)};
    exposures += pinnable_bytes != 0 ? 1 : 0;
    return pinnable_bytes != 0;
  }
  void withdraw(const Exposure& /*exposure*/) noexcept override { --exposures; }
  ssize_t read(void* /*into*/, size_t length, RemoteBuffer /*from*/, const Pin* /*hint*/,
               uint64_t token) noexcept override {
    return pinnable_bytes != 0 ? start(length, token) : -FI_ENOMEM;
  }
  ssize_t rma_write(std::span<const iovec> from, RemoteBuffer /*to*/, bool /*whole*/, const Pin* /*hint*/,
                    uint64_t token) noexcept override {
    return start(from[0].iov_len, token);
  }
  void wake_peer() noexcept override { ++wakes; }
  void close() noexcept override { closed = true; }

  size_t room = SIZE_MAX;  // in packets
  size_t pinnable_bytes = SIZE_MAX;
  std::deque<std::vector<std::byte>> packets;
  std::vector<Access> accesses;
  int exposures = 0;
  int wakes = 0;
  bool closed = false;

 private:
  ssize_t start(size_t length, uint64_t token) {
    accesses.push_back({length, token});
    return static_cast<ssize_t>(length);
  }
};

class OnePeer : public testing::Test {
 protected:
  OnePeer() {
    PeerTable::attach(peer_, member_);
    reopen();
  }

  // After a change to the channel's limits.
  void reopen() {
    Outbox::open(peer_, channel_, stats_.traffic[0]);
    flow_.open(peer_);
  }

  // Takes the oldest packet, which must be of this kind.
  template <class Header>
  Header take(wire::Kind kind) {
    Header header{};
    wire::Bytes packet;
    if (!channel_.packets.empty()) packet = channel_.packets.front();
    EXPECT_TRUE(wire::take_header(packet, header));
    EXPECT_EQ(wire::prefix_of(header).kind, kind);
    if (!channel_.packets.empty()) channel_.packets.pop_front();
    return header;
  }

  // The error of each entry in the queue, which is then empty.
  std::vector<int> outcomes() {
    std::vector<int> errors;
    while (!queue_.empty())
      errors.push_back(queue_.ready() != 0 ? (queue_.pop(), 0) : queue_.pop_failure()->error);
    return errors;
  }

  // The start of `memory_`.
  BufferView buffer(size_t length) {
    piece_ = {memory_.data(), length};
    return {&piece_, 1};
  }

  std::vector<std::byte> memory_{size_t{1} << 20};
  iovec piece_{};
  EndpointStats stats_;
  RegionTable regions_;
  CompletionQueue queue_{0};
  Counter counter_;
  RecordingChannel channel_;
  Scheduler scheduler_;
  SlabHeap heap_{stats_.unexpected_pool};
  RequestPools pools_{stats_, scheduler_.clock_ns()};
  Peer peer_;
  Member member_{
      Completions({&queue_, &queue_, &counter_, &counter_, &counter_, &counter_, &counter_, &counter_}),
      &stats_, &inbox_, nullptr};
  Completions& completions_ = member_.completions;
  Inbox inbox_{member_, pools_.receives, heap_};
  Outbox outbox_{scheduler_};
  FlowControl flow_{{}, stats_, scheduler_, outbox_};
  Sources sources_{pools_.sources, regions_, scheduler_, outbox_};
  Sinks sinks_{pools_.sinks, regions_, scheduler_, outbox_};
};

}  // namespace pinion::test
