// A link that does what the fuzzer's input says, and holds the engine to its side of the link contract.
#pragma once

#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "link/link.h"
#include "test/fuzz/check.h"

namespace pinion::fuzz {

// How the link answers, until the script changes it.
struct Mood {
  bool is_full = false;
  bool refuses_to_expose = false;
  int transfer_error = 0;
  size_t chunk_bytes = SIZE_MAX;
};

class ScriptedChannel final : public Channel {
 public:
  ScriptedChannel(LinkKind link_kind, const Address& peer, const Mood& mood)
      : Channel(link_kind, peer), mood_(mood) {
    limits = {.rendezvous_bytes = 4096,
              .commit_reaches_peer = kind == LinkKind::local,
              .direct_rma = kind == LinkKind::verbs};
  }

  std::byte* reserve(size_t bytes) noexcept override {
    check(bytes <= limits.packet_bytes, "a packet fits its channel");
    if (!is_open || is_closing || mood_.is_full) return nullptr;
    reserved_ = std::vector<std::byte>(bytes);  // of exactly this size, for the sanitizer
    return reserved_.data();
  }

  void commit(size_t bytes, CommitOptions options) noexcept override {
    check(bytes == reserved_.size(), "a packet is as long as its reservation");
    if (options.confirm) ++unconfirmed;
    for (size_t at = sizeof(uint64_t); at + sizeof(uint64_t) <= std::min<size_t>(bytes, 72);
         at += sizeof(uint64_t)) {
      uint64_t word = 0;
      std::memcpy(&word, &reserved_[at], sizeof word);
      // A request's name has a small generation in its upper half.
      if (word >> 32 != 0 && word >> 44 == 0) names.push_front(word);
    }
  }

  bool expose(const void* address, size_t length, bool /*speculative*/, const Pin* /*hint*/,
              Exposure& exposure) noexcept override {
    if (mood_.refuses_to_expose) return false;
    exposure = {std::min(length, mood_.chunk_bytes), 1, ++last_handle_};
    exposures[exposure.handle] = {static_cast<const std::byte*>(address), exposure.length};
    return true;
  }

  void withdraw(const Exposure& exposure) noexcept override {
    check(exposures.erase(exposure.handle) == 1, "each exposure is withdrawn once");
  }

  ssize_t read(void* into, size_t length, RemoteBuffer /*from*/, const Pin* /*hint*/,
               uint64_t token) noexcept override {
    return start({into, length}, token);
  }

  void cancel_read(uint64_t token) noexcept override {
    if (limits.direct_rma) return;
    std::erase_if(transfers, [token](const Transfer& transfer) { return transfer.token == token; });
  }

  ssize_t rma_write(std::span<const iovec> from, RemoteBuffer /*to*/, bool whole, const Pin* /*hint*/,
                    uint64_t token) noexcept override {
    if (whole && from[0].iov_len > mood_.chunk_bytes) return -FI_EMSGSIZE;
    // A short write has been copied, and its buffer may go.
    const ssize_t taken = start(from[0], token);
    if (taken > 0 && taken <= 1024) transfers.back().local.iov_len = 0;
    return taken;
  }

  ssize_t rma_read(std::span<const iovec> into, RemoteBuffer /*from*/, const Pin* /*hint*/,
                   uint64_t token) noexcept override {
    return start(into[0], token);
  }

  void close() noexcept override { is_closing = true; }
  void abort() noexcept override {
    close();
    transfers.clear();
  }

  // Touches what an adapter still may, so that the sanitizer sees memory that was given up too early.
  void touch_lent_memory() const {
    static std::array<std::byte, 2> sink;
    const auto touch = [](std::span<const std::byte> bytes) {
      if (!bytes.empty()) sink = {bytes.front(), bytes.back()};
      asm volatile("" : : "r"(&sink) : "memory");
    };
    for (const auto& [handle, bytes] : exposures) touch(bytes);
    for (const Transfer& transfer : transfers) {
      touch({static_cast<const std::byte*>(transfer.local.iov_base), transfer.local.iov_len});
    }
  }

  struct Transfer {
    iovec local;
    uint64_t token;
  };

  bool is_open = false, is_closing = false;
  uint32_t unconfirmed = 0;
  std::deque<Transfer> transfers;
  std::map<uint64_t, std::span<const std::byte>> exposures;
  std::deque<uint64_t> names;  // that the engine has sent, newest first

 private:
  ssize_t start(iovec local, uint64_t token) {
    if (mood_.is_full || is_closing) return -FI_EAGAIN;
    if (mood_.transfer_error != 0) return -mood_.transfer_error;
    local.iov_len = std::min(local.iov_len, mood_.chunk_bytes);
    transfers.push_back({local, token});
    return static_cast<ssize_t>(local.iov_len);
  }

  const Mood& mood_;
  std::vector<std::byte> reserved_;
  uint64_t last_handle_ = 0;
};

class ScriptedLink final : public Link {
 public:
  explicit ScriptedLink(LinkKind link_kind) : kind_(link_kind) {}

  [[nodiscard]] LinkKind kind() const noexcept override { return kind_; }
  void start(LinkListener& new_listener, TrafficStats& /*stats*/) override { listener = &new_listener; }
  Channel* connect(const Address& address) override {
    check(!channels.contains(address), "a peer has one channel");
    return &channel_to(address);
  }
  bool poll() noexcept override {
    if (!at_next_poll) return false;
    std::exchange(at_next_poll, nullptr)();
    return true;
  }
  void tick(uint64_t /*now_ns*/) noexcept override {}
  [[nodiscard]] bool needs_tick() const noexcept override { return false; }
  int wait_fd() override { return -1; }
  bool prepare_sleep() noexcept override { return false; }

  ScriptedChannel& channel_to(const Address& address) {
    std::unique_ptr<ScriptedChannel>& channel = channels[address];
    if (!channel) channel = std::make_unique<ScriptedChannel>(kind_, address, mood);
    return *channel;
  }

  // Only from at_next_poll.
  void end(const Address& address, int error) {
    const auto entry = channels.extract(address);
    if (entry.empty()) return;
    ScriptedChannel& channel = *entry.mapped();
    const bool by_owner = std::exchange(channel.is_closing, true);
    listener->on_closed(channel, by_owner ? 0 : error, "the script ended it");
    check(channel.exposures.empty(), "exposures end with their channel");
  }

  Mood mood;
  LinkListener* listener = nullptr;
  std::function<void()> at_next_poll;
  std::map<Address, std::unique_ptr<ScriptedChannel>> channels;

 private:
  LinkKind kind_;
};

}  // namespace pinion::fuzz
