// The sockets of the local link, and the one message that each side sends on them.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "base/address.h"
#include "base/os/file_descriptor.h"
#include "link/link.h"

namespace pinion::local {

enum class Step : uint16_t {
  hello,      // from the dialler, with the endpoint's and the connection's memory
  welcome,    // with the endpoint's memory
  crossed,    // our own dial to you wins
  refused,    // another user, another version or nonsense
  exhausted,  // out of descriptors, memory or slots
};

// The first two fields keep their place in every version.
struct Handshake {
  static constexpr uint32_t pinion_magic = 0x4c4e4950;  // "PINL"

  uint32_t magic = pinion_magic;
  uint16_t version = wire_version;
  Step step = Step::hello;
  uint16_t features = offered_features;
  uint16_t context = 0;        // of a scalable endpoint
  uint32_t doorbell_slot = 0;  // the connection's bit in the sender's doorbell
  int32_t pid = 0;             // as the sender sees it
  Address name;
};
static_assert(sizeof(Handshake) == 48 && std::has_unique_object_representations_v<Handshake>);

// Throws Error(FI_EINVAL) with what is wrong.
Handshake parse_handshake(std::span<const std::byte> bytes);

struct Received {
  Handshake handshake;
  FileDescriptor endpoint_memory, connection_memory;
};

// False if the other side has hung up. Throws Error.
bool send_handshake(int socket, const Handshake& handshake, std::span<const int> fds = {});
// Empty if nothing has arrived yet. Throws Error, with FI_ECONNRESET if the other side has hung up.
std::optional<Received> receive_handshake(int socket);

// The socket address `@pinion/NAME`. It is abstract, so that it ends with its process and belongs to the
// network namespace, as an IP port does.
class AbstractName {
 public:
  explicit AbstractName(std::string_view name) noexcept;

  [[nodiscard]] const sockaddr* address() const noexcept {
    return reinterpret_cast<const sockaddr*>(&address_);
  }
  [[nodiscard]] socklen_t length() const noexcept { return length_; }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX, .sun_path = "\0pinion/"};
  socklen_t length_;
};

// Holds `name` on this node without listening. Empty if its identity is taken. Throws Error.
FileDescriptor bind_name(const Address& name);
// From now on dials queue on a socket from bind_name. Throws Error.
void start_listening(const FileDescriptor& socket);
// Refuses the dials that have queued and all later ones, even if a forked child holds the socket too.
void stop_listening(const FileDescriptor& socket) noexcept;
// Empty if the listener's backlog is full. Throws Error, with FI_ECONNREFUSED if nobody listens.
FileDescriptor dial_name(const Address& peer);

}  // namespace pinion::local
