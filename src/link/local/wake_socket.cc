// Naming the wake socket, and sending and hearing requests.
#include "link/local/wake_socket.h"

#include <sys/socket.h>

#include <array>
#include <charconv>
#include <string_view>

#include "base/os/cancel_state.h"
#include "base/os/system.h"
#include "link/local/handshake.h"
#include "link/local/shared_memory.h"

namespace pinion::local {
namespace {

AbstractName name_of_socket(uint64_t number) noexcept {
  std::array<char, 32> text{"wake-"};
  const char* end = std::to_chars(&text[std::string_view(text.data()).size()], &text.back(), number, 16).ptr;
  return AbstractName({text.data(), end});
}

}  // namespace

WakeSocket::WakeSocket(WakeBoard& own)
    : own_(own), socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  if (!socket_) throw_system_error("open a Unix socket");
  const uint64_t number = random_u64();
  const AbstractName name = name_of_socket(number);
  if (bind(socket_.get(), name.address(), name.length()) != 0) throw_system_error("bind a Unix socket");
  own_.socket_number.store(number);
}

// In this order, a peer that still sees the old count knows that the listener has yet to be called.
void WakeSocket::start(LinkListener& listener) {
  watch_ = ControlWatch(socket_.get(), [this, &listener] {
    std::array<mmsghdr, 64> discarded{};
    recvmmsg(socket_.get(), discarded.data(), discarded.size(), MSG_DONTWAIT, nullptr);
    own_.hearings.fetch_add(1);
    listener.on_wake_request();
  });
}

void WakeSocket::request(const WakeBoard& peer, std::optional<uint64_t>& asked_at) const noexcept {
  const uint64_t hearings = peer.hearings.load();
  if (asked_at == hearings) return;
  const AbstractName name = name_of_socket(peer.socket_number.load());
  const Uncancellable uncancellable;
  if (sendto(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, name.address(), name.length()) == 1) {
    asked_at = hearings;
  }
}

}  // namespace pinion::local
