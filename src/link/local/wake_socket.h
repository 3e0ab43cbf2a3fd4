// An endpoint's datagram socket, through which it asks for a peer's attention and hears such requests. The
// connections' sockets cannot serve: their bytes are for sleepers, and must not wake the control thread.
#pragma once

#include <optional>

#include "base/os/file_descriptor.h"
#include "core/control_thread.h"
#include "link/link.h"
#include "link/local/layout.h"

namespace pinion::local {

class WakeSocket {
 public:
  // Publishes the socket's name in `own`, which outlives it. Throws Error.
  explicit WakeSocket(WakeBoard& own);
  // Requests that came earlier have waited. Throws Error.
  void start(LinkListener& listener);

  // `asked_at` is the caller's record of its last request to this peer. No other is sent until the peer has
  // heard that one, so that stopped peers do not use up this socket's buffer.
  void request(const WakeBoard& peer, std::optional<uint64_t>& asked_at) const noexcept;

 private:
  WakeBoard& own_;
  FileDescriptor socket_;
  ControlWatch watch_;
};

}  // namespace pinion::local
