// Socket names, and sending and checking the handshake message.
#include "link/local/handshake.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <string>
#include <vector>

#include "link/local/layout.h"
#include "link/local/shared_memory.h"

namespace pinion::local {
namespace {

constexpr size_t max_passed_fds = 2;

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(max_passed_fds * sizeof(int))> bytes{};
};

// Binds or connects.
bool use_name(decltype(connect) call, const FileDescriptor& socket, const Address& address) {
  const AbstractName name(address.text());
  return call(socket.get(), name.address(), name.length()) == 0;
}

FileDescriptor open_socket() {
  FileDescriptor fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd) throw_system_error("open a Unix socket");
  return fd;
}

// Empty if the name is taken.
FileDescriptor bind_exactly(const Address& address) {
  FileDescriptor fd = open_socket();
  if (use_name(bind, fd, address)) return fd;
  if (errno == EADDRINUSE) return {};
  throw_system_error("bind a Unix socket");
}

bool is_free(const Address& name) { return static_cast<bool>(bind_exactly(name)); }

// The other names under which the endpoint that `name` means may have been opened.
std::vector<Address> aliases_of(const Address& name) {
  std::vector<Address> aliases;
  for (Address alias : default_addresses()) {
    alias.port = name.port;
    if (alias.identity() == name.identity() && !alias.same_ip(name)) aliases.push_back(alias);
  }
  return aliases;
}

size_t take_descriptors(msghdr& message, Received& received) noexcept {
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header == nullptr || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) return 0;
  std::array<int, max_passed_fds> fds{-1, -1};
  const size_t bytes = std::min(header->cmsg_len - CMSG_LEN(0), sizeof fds);
  std::memcpy(fds.data(), CMSG_DATA(header), bytes);
  received.endpoint_memory.reset(fds[0]);
  received.connection_memory.reset(fds[1]);
  return bytes / sizeof(int);
}

}  // namespace

AbstractName::AbstractName(std::string_view name) noexcept {
  const size_t start = 1 + std::strlen(&address_.sun_path[1]);
  const size_t copied = name.copy(&address_.sun_path[start], sizeof address_.sun_path - start);
  length_ = offsetof(sockaddr_un, sun_path) + start + copied;
}

Handshake parse_handshake(std::span<const std::byte> bytes) {
  Handshake handshake;
  if (bytes.size() < offsetof(Handshake, step)) throw Error(FI_EINVAL, "it does not speak Pinion");
  std::memcpy(&handshake, bytes.data(), std::min(bytes.size(), sizeof handshake));
  if (handshake.magic != Handshake::pinion_magic) throw Error(FI_EINVAL, "it does not speak Pinion");
  if (handshake.version != wire_version) {
    throw Error(FI_EINVAL, "it speaks protocol version " + std::to_string(handshake.version) +
                               " and this process version " + std::to_string(wire_version) +
                               "; run the same Pinion release on both sides");
  }
  const bool named = (handshake.name.family == AF_INET || handshake.name.family == AF_INET6) &&
                     handshake.name.port > handshake.context && handshake.context < max_contexts;
  if (bytes.size() != sizeof handshake || handshake.step > Step::exhausted ||
      handshake.doorbell_slot >= max_connections || !named) {
    throw Error(FI_EINVAL, "its handshake is malformed");
  }
  return handshake;
}

bool send_handshake(int socket, const Handshake& handshake, std::span<const int> fds) {
  iovec data{const_cast<Handshake*>(&handshake), sizeof handshake};
  ControlBuffer control;
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  if (!fds.empty()) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(fds.size_bytes());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  }
  if (sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return true;
  if (errno == EPIPE || errno == ECONNRESET) return false;
  throw_system_error("send a handshake");
}

std::optional<Received> receive_handshake(int socket) {
  std::array<std::byte, sizeof(Handshake) + 1> bytes{};
  iovec data{bytes.data(), bytes.size()};
  ControlBuffer control;
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  ssize_t count = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  // A side that closes without reading our handshake leaves an error in front of its own.
  if (count < 0 && errno == ECONNRESET) count = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (count < 0 && errno == EAGAIN) return std::nullopt;
  if (count < 0) throw_system_error("receive a handshake");

  Received received;
  const size_t fds = take_descriptors(message, received);
  if (count == 0) throw Error(FI_ECONNRESET, "it hung up without a handshake");
  received.handshake = parse_handshake({bytes.data(), static_cast<size_t>(count)});
  if ((message.msg_flags & MSG_CTRUNC) != 0 && fds < max_passed_fds) {
    errno = EMFILE;
    throw_system_error("receive shared memory");
  }
  return received;
}

// Our own name is bound first, so that of two endpoints that race for one identity, one at most succeeds.
FileDescriptor bind_name(const Address& name) {
  FileDescriptor fd = bind_exactly(name);
  return fd && std::ranges::all_of(aliases_of(name), is_free) ? std::move(fd) : FileDescriptor();
}

void start_listening(const FileDescriptor& socket) {
  if (listen(socket.get(), max_connections) != 0) throw_system_error("listen on a Unix socket");
}

void stop_listening(const FileDescriptor& socket) noexcept {
  shutdown(socket.get(), SHUT_RDWR);
  while (FileDescriptor(accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC))) {
  }
}

FileDescriptor dial_name(const Address& peer) {
  FileDescriptor fd = open_socket();
  std::vector<Address> candidates = aliases_of(peer);
  candidates.insert(candidates.begin(), peer);
  for (const Address& candidate : candidates) {
    if (use_name(connect, fd, candidate)) return fd;
    if (errno == EAGAIN) return {};
    if (errno != ECONNREFUSED) throw_system_error("connect a Unix socket");
  }
  throw Error(FI_ECONNREFUSED, "no endpoint on this node listens on that address and port");
}

}  // namespace pinion::local
