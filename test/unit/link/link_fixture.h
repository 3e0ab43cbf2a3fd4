// A listener that records what a link reports, and forked peers that are stepped from the test.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/os/file_descriptor.h"
#include "link/open_links.h"

namespace pinion::test {

using Bytes = std::vector<std::byte>;

Address loopback(uint16_t port);
Bytes pattern(size_t length, uint32_t seed);
// Repeats `done` until it holds; false after 20 s.
[[nodiscard]] bool eventually(const std::function<bool()>& done);
bool is_readable(int fd, int wait_ms = 0);
size_t open_descriptors();

class Endpoint final : public LinkListener {
 public:
  struct Closed {
    int error;
    std::string reason;
    size_t packets_before;
  };

  explicit Endpoint(LinkKind kind = LinkKind::local, uint16_t port = 0);
  explicit Endpoint(const Address& name, LinkKind kind = LinkKind::local);
  ~Endpoint() { link.reset(); }

  [[nodiscard]] uint16_t port() const { return set_.name.port; }
  // Polls once, and ticks every millisecond or so.
  void progress();
  [[nodiscard]] bool until(const std::function<bool()>& done);
  // The open channel to that port, dialled if there is none. Throws if it does not open.
  Channel& connect(uint16_t peer_port);
  Channel& accept();
  static bool try_send(Channel& channel, const Bytes& packet, CommitOptions options = {});
  void send(Channel& channel, const Bytes& packet);
  Bytes receive();
  RemoteBuffer expose(Channel& channel, const Bytes& buffer);
  // Reads all of `into`; returns the first error of read() or on_transfer as a positive code.
  int read(Channel& channel, Bytes& into, RemoteBuffer from);

  std::atomic<size_t> wake_requests = 0;
  std::unique_ptr<Link> link;
  std::map<uint16_t, Channel*> channels;  // open ones
  size_t opened = 0, confirmed = 0;
  std::deque<Bytes> packets;
  std::vector<std::pair<uint64_t, int>> transfers;
  std::vector<Closed> closed;
  std::function<void(Channel&)> after_packet;
  Exposure last_exposure;
  uintptr_t last_packet_end = 0;

 private:
  void on_opened(Channel& channel) noexcept override;
  void on_packet(Channel& channel, const std::byte* packet, size_t bytes) noexcept override;
  void on_confirmed(Channel& channel, uint32_t count) noexcept override;
  void on_transfer(Channel& channel, uint64_t token, int error) noexcept override;
  void on_closed(Channel& channel, int error, std::string_view reason) noexcept override;
  void on_wake_request() noexcept override { ++wake_requests; }

  LinkSet set_;
  TrafficStats stats_;
  uint64_t ticked_ns_ = 0;
};

// Numbers between a test and its child, outside the link.
class Pipe {
 public:
  void put(uint64_t value = 0) const;
  uint64_t get() const;
  [[nodiscard]] bool has_value() const { return is_readable(socket.get()); }
  void put_buffer(RemoteBuffer buffer) const;
  [[nodiscard]] RemoteBuffer get_buffer() const;

  FileDescriptor socket;
};

// Make children before endpoints: sanitizers do not follow a fork of a process that has threads.
class Child : public Pipe {
 public:
  explicit Child(const std::function<void(Pipe& parent)>& body);
  ~Child();

  [[nodiscard]] pid_t pid() const { return pid_; }
  void stop() const;
  void resume() const;
  void kill();
  // Whether the body returned with no failed expectation.
  [[nodiscard]] bool succeeds();

 private:
  pid_t pid_;
};

// Makes a system call fail with `error` in this process from now on. False where seccomp is unavailable.
[[nodiscard]] bool deny_system_call(long number, int error);

}  // namespace pinion::test
