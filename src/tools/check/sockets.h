// The TCP connections between the first process and the others. They carry orders and outcomes, and no test
// data.
#pragma once

#include "base/os/file_descriptor.h"
#include "tools/check/invitation.h"

namespace pinion::check {

struct HostAndPort {
  std::string host;
  std::string port;
};

// Reads HOST:PORT, [IPV6]:PORT, PORT or HOST. What is left out is empty. Throws Error.
HostAndPort parse_host_and_port(const std::string& text);

// On every address and any free port, unless `place` says otherwise. Fills in where others can find it.
// Throws Error.
FileDescriptor listen_on(const HostAndPort& place, Invitation& invitation);

// The invitation's hosts, in the order in which this node should try them.
std::vector<std::string> hosts_to_try(const Invitation& invitation);
// Throws Error.
FileDescriptor connect_to(const HostAndPort& place);

}  // namespace pinion::check
