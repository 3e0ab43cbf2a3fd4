// A stream socket that carries the check's own messages: lines of fields with tabs between them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/os/file_descriptor.h"

namespace pinion::check {

// The first field says what it is.
using Message = std::vector<std::string>;

class Connection {
 public:
  explicit Connection(FileDescriptor socket) : socket_(std::move(socket)) {}

  // Throws Error.
  static std::pair<Connection, Connection> make_pair();

  [[nodiscard]] int descriptor() const { return socket_.get(); }
  [[nodiscard]] bool is_open() const { return static_cast<bool>(socket_); }
  void close() { socket_.reset(); }

  // Neither waits. A failure, or a line of absurd length, closes the connection.
  void send(const Message& message);
  std::optional<Message> receive();
  // Empty at the deadline, or once the connection is closed.
  std::optional<Message> receive_by(uint64_t deadline_ns);

 private:
  FileDescriptor socket_;
  std::string received_;
};

// For poll. 0 if the deadline has passed.
int milliseconds_until(uint64_t deadline_ns);

}  // namespace pinion::check
