// Tells `pinion run`, if it started this process, whether the provider was used. An event is one byte, sent
// to a datagram socket on this node.
#pragma once

#include <sys/un.h>

#include <cstdint>

namespace pinion {

// Holds the socket's name.
inline constexpr const char* run_variable = "PINION_RUN";

enum class RunEvent : uint8_t {
  loaded,  // by libfabric
  opened,  // the process has an endpoint
  unused,  // it has closed them all, and none had traffic
  used
};

sockaddr_un run_socket_address(const char* name) noexcept;
// Never waits, and says nothing if the socket is not there.
void report_to_run(RunEvent event) noexcept;

}  // namespace pinion
