// An active InfiniBand or RoCE port that has an IP address.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/subnet.h"

namespace pinion {

struct Adapter {
  std::string device;
  uint8_t port = 1;
  std::vector<Address> addresses;  // routable ones first
  std::vector<Subnet> subnets;     // what it reaches without a router
  bool near = true;                // no farther from this thread's memory than any other rail
};

}  // namespace pinion
