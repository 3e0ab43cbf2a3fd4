// The messages between the coordinator and a member.
//
//   member                         coordinator
//   hello KEY VERSION MEMBER  ->
//                             <-   welcome SECONDS_LEFT, or refused REASON
//                             <-   test ORDER
//   say TEXT                 <->   passed on to the other side of the test
//                             <-   stop
//   outcome OUTCOME           ->   exactly one for each test
//                             <-   end STATUS VERDICT
#pragma once

#include "tools/check/connection.h"
#include "tools/check/model.h"

namespace pinion::check {

// One side's part in a test.
struct Order {
  bool first = false;
  Path::Kind path = Path::Kind::local;
  std::string interface;  // of the one rail
  Depth depth = Depth::data;
  uint64_t timeout_ns = 0;  // for any one operation
};

struct Hello {
  std::string key;
  std::string version;
  Member member;
};

Message encode(const Hello& hello);
Message encode(const Order& order);
Message encode(const Outcome& outcome);

// Each is empty if the message is of another kind, or malformed.
std::optional<Hello> decode_hello(const Message& message);
std::optional<Order> decode_order(const Message& message);
std::optional<Outcome> decode_outcome(const Message& message);

}  // namespace pinion::check
