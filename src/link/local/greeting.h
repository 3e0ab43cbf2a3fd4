// The sockets of the local link, and the one message that each side sends on them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/address.h"
#include "base/os/file_descriptor.h"
#include "link/link.h"

namespace pinion::local {

enum class Verdict : uint16_t {
  hello,      // from the dialler, with the endpoint's and the connection's memory
  welcome,    // with the endpoint's memory
  crossed,    // our own dial to you wins
  refused,    // another user, another version or nonsense
  exhausted,  // out of descriptors, memory or slots
};

// The first two fields keep their place in every version.
struct Greeting {
  static constexpr uint32_t pinion_magic = 0x4c4e4950;  // "PINL"

  uint32_t magic = pinion_magic;
  uint16_t version = wire_version;
  Verdict verdict = Verdict::hello;
  uint32_t capabilities = offered_features;
  uint32_t bell_slot = 0;  // what the other side rings
  int32_t pid = 0;         // as the sender sees it
  Address name;
};
static_assert(sizeof(Greeting) == 44 && std::has_unique_object_representations_v<Greeting>);

// Throws Error(FI_EINVAL) with what is wrong.
Greeting parse_greeting(std::span<const std::byte> bytes);

struct Received {
  Greeting greeting;
  FileDescriptor endpoint_memory, connection_memory;
};

// False if the other side has hung up. Throws Error.
bool send_greeting(int socket, const Greeting& greeting, std::span<const int> fds = {});
// Empty if nothing has arrived yet. Throws Error, with FI_ECONNRESET if the other side has hung up.
std::optional<Received> receive_greeting(int socket);

// Holds `port` on this node without listening. Empty if it is taken. Throws Error.
FileDescriptor bind_port(uint16_t port);
// Empty if the listener's backlog is full. Throws Error, with FI_ECONNREFUSED if nobody listens.
FileDescriptor dial_port(uint16_t port);

}  // namespace pinion::local
