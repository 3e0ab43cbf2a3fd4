#include "tools/check/connection.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "base/os/system.h"
#include "tools/files.h"
#include "tools/text.h"

namespace pinion::check {
namespace {

constexpr size_t max_line_bytes = 32768;
constexpr size_t max_field_bytes = 1000;

Message fields_of(std::string_view line) {
  Message message;
  for (size_t start = 0; start <= line.size();) {
    const size_t end = std::min(line.find('\t', start), line.size());
    message.push_back(printable(line.substr(start, end - start)));
    start = end + 1;
  }
  return message;
}

}  // namespace

std::pair<Connection, Connection> Connection::make_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) cannot("open a socket pair");
  return {Connection(FileDescriptor(ends[0])), Connection(FileDescriptor(ends[1]))};
}

void Connection::send(const Message& message) {
  std::string line;
  for (const std::string& field : message) line += printable(field.substr(0, max_field_bytes)) + '\t';
  line.back() = '\n';
  // The socket's buffer holds far more than is ever unanswered. What the other end sent can still be read.
  if (::send(socket_.get(), line.data(), line.size(), MSG_DONTWAIT | MSG_NOSIGNAL) != std::ssize(line))
    shutdown(socket_.get(), SHUT_RDWR);
}

std::optional<Message> Connection::receive() {
  size_t end = 0;
  while ((end = received_.find('\n')) == std::string::npos) {
    std::array<char, 4096> buffer{};
    const ssize_t length = recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (length < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    if (length <= 0 || received_.size() > max_line_bytes) {
      close();
      return std::nullopt;
    }
    received_.append(buffer.data(), static_cast<size_t>(length));
  }
  Message message = fields_of(std::string_view(received_).substr(0, end));
  received_.erase(0, end + 1);
  return message;
}

std::optional<Message> Connection::receive_by(uint64_t deadline_ns) {
  while (true) {
    std::optional<Message> message = receive();
    if (message || !is_open() || now_ns() >= deadline_ns) return message;
    pollfd readable{socket_.get(), POLLIN};
    poll(&readable, 1, milliseconds_until(deadline_ns));
  }
}

int milliseconds_until(uint64_t deadline_ns) {
  const uint64_t now = now_ns();
  return now < deadline_ns ? static_cast<int>((deadline_ns - now) / millisecond_ns + 1) : 0;
}

}  // namespace pinion::check
