// A link between engines of one process whose every answer a test can spoil.
#pragma once

#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <vector>

#include "link/link.h"

namespace pinion::test {

struct LinkFaults {
  size_t queued_packets = 1000;
  size_t chunk_bytes = size_t{1} << 30;
  int expose_refusal_percent = 0;
  int read_refusal_percent = 0;
  int busy_percent = 0;
  bool quiet = false;       // polls report nothing, and sleep is allowed
  bool slow_close = false;  // a channel that is closed does not end
};

class MemoryLink;

struct MemoryNetwork {
  explicit MemoryNetwork(unsigned seed = 1) : random(seed) {}
  bool chance(int percent) { return static_cast<int>(random() % 100) < percent; }

  std::mt19937 random;
  LinkFaults faults;
  std::map<Address, MemoryLink*> links;
  std::map<uint64_t, iovec> exposures;
  uint64_t next_key = 1;
};

class MemoryChannel final : public Channel {
 public:
  MemoryChannel(MemoryNetwork& network, const Address& peer)
      : Channel(LinkKind::local, peer), network_(network) {
    limits.commit_reaches_peer = true;
  }
  ~MemoryChannel() {
    if (other != nullptr) other->other = nullptr;
  }

  std::byte* reserve(size_t bytes) noexcept override {
    if (!opened || closing || other == nullptr || other->inbox.size() >= network_.faults.queued_packets)
      return nullptr;
    if (bytes > limits.packet_bytes) std::abort();
    reserved_.resize(bytes);
    return reserved_.data();
  }
  void commit(size_t /*bytes*/, CommitOptions /*options*/) noexcept override {
    other->inbox.push_back(reserved_);
  }

  bool expose(const void* address, size_t length, bool /*speculative*/, const Pin* /*hint*/,
              Exposure& exposure) noexcept override {
    if (network_.chance(network_.faults.expose_refusal_percent)) return false;
    exposure = {std::min(length, network_.faults.chunk_bytes), network_.next_key++};
    network_.exposures[exposure.key] = {const_cast<void*>(address), exposure.length};
    return true;
  }
  void withdraw(const Exposure& exposure) noexcept override {
    if (network_.exposures.erase(exposure.key) != 1) std::abort();
  }
  ssize_t read(void* into, size_t length, RemoteBuffer from, const Pin* /*hint*/,
               uint64_t token) noexcept override {
    if (network_.chance(network_.faults.busy_percent)) return -FI_EAGAIN;
    if (network_.chance(network_.faults.read_refusal_percent)) return -FI_ENOMEM;
    reads_.push_back({into, std::min(length, network_.faults.chunk_bytes * 2 / 3), from, token});
    return static_cast<ssize_t>(reads_.back().length);
  }
  void cancel_read(uint64_t token) noexcept override {
    std::erase_if(reads_, [token](const Read& read) { return read.token == token; });
  }
  void close() noexcept override { closing = true; }

  // Returns false once the channel has ended.
  bool poll(LinkListener& listener) {
    if (!opened && other != nullptr) {
      opened = true;
      listener.on_opened(*this);
    }
    for (size_t count = reads_.size(); count != 0 && !closing && !reads_.empty(); --count) {
      const Read read = reads_.front();
      reads_.pop_front();
      listener.on_transfer(*this, read.token, carry_out(read));
    }
    for (; !inbox.empty() && !closing; inbox.pop_front()) {
      listener.on_packet(*this, inbox.front().data(), inbox.front().size());
    }
    if (closing ? network_.faults.slow_close : other != nullptr) return true;
    listener.on_closed(*this, closing ? 0 : (opened ? FI_ECONNRESET : FI_ECONNREFUSED),
                       "the other end is gone");
    return false;
  }

  MemoryChannel* other = nullptr;
  std::deque<std::vector<std::byte>> inbox;
  bool opened = false;
  bool closing = false;

 private:
  struct Read {
    void* into;
    size_t length;
    RemoteBuffer from;
    uint64_t token;
  };

  int carry_out(const Read& read) {
    const auto exposure = network_.exposures.find(read.from.key);
    if (exposure == network_.exposures.end() || other == nullptr) return FI_EACCES;
    const size_t offset = read.from.address - reinterpret_cast<uintptr_t>(exposure->second.iov_base);
    if (offset + read.length > exposure->second.iov_len) std::abort();
    std::memcpy(read.into, static_cast<std::byte*>(exposure->second.iov_base) + offset, read.length);
    return 0;
  }

  MemoryNetwork& network_;
  std::vector<std::byte> reserved_;
  std::deque<Read> reads_;
};

class MemoryLink final : public Link {
 public:
  MemoryLink(MemoryNetwork& network, const Address& name) : network_(network), name_(name) {
    network.links[name] = this;
  }
  ~MemoryLink() override { network_.links.erase(name_); }

  [[nodiscard]] LinkKind kind() const noexcept override { return LinkKind::local; }
  void start(LinkListener& listener, TrafficStats& /*stats*/) override { listener_ = &listener; }

  Channel* connect(const Address& address) override {
    for (const auto& channel : channels) {
      if (channel->peer_address == address && !channel->opened && channel->other != nullptr)
        return channel.get();
    }
    MemoryChannel& near = *channels.emplace_back(std::make_unique<MemoryChannel>(network_, address));
    if (const auto far = network_.links.find(address); far != network_.links.end()) {
      near.other = far->second->channels.emplace_back(std::make_unique<MemoryChannel>(network_, name_)).get();
      near.other->other = &near;
    }
    return &near;
  }

  bool poll() noexcept override {
    for (size_t index = 0; index < channels.size();) {
      if (channels[index]->poll(*listener_)) {
        ++index;
      } else {
        channels.erase(channels.begin() + static_cast<ptrdiff_t>(index));
      }
    }
    return !network_.faults.quiet;
  }
  void tick(uint64_t /*now_ns*/) noexcept override {}
  [[nodiscard]] bool needs_tick() const noexcept override { return false; }
  int wait_fd() override { return -1; }
  bool prepare_sleep() noexcept override { return network_.faults.quiet; }

  std::vector<std::unique_ptr<MemoryChannel>> channels;

 private:
  MemoryNetwork& network_;
  Address name_;
  LinkListener* listener_ = nullptr;
};

}  // namespace pinion::test
