// A member's part in a run. It calls libfabric only in child processes, so that a driver that hangs or
// crashes fails one test, and so that each test can have settings of its own.
#pragma once

#include "tools/check/connection.h"
#include "tools/check/model.h"

namespace pinion::check {

// This process's host, rails, and what is wrong with its node.
Member describe_self(uint32_t rank);

struct Ending {
  bool passed = false;
  std::string verdict;
};

// Runs the tests that the coordinator orders. Throws Error if it goes away, or at the deadline.
Ending take_part(Connection& coordinator, uint64_t deadline_ns);

}  // namespace pinion::check
