// An endpoint as its engine knows it. Most engines serve one; those behind connected endpoints and shared
// transmit contexts serve many.
#pragma once

#include "engine/completion/completions.h"

namespace pinion {

class Receiver;
struct Inbox;

struct Member {
  Completions completions;
  EndpointStats* stats;  // counts the traffic of its peers
  Inbox* inbox;          // gets their messages: its own, or that of a shared receive context
  Receiver* receiver;    // of its engine
  Peer* peer = nullptr;  // the only one of a connected endpoint
};

// The endpoint that gets the peer's messages, and counts its accesses.
inline Member& member_of(const Peer& peer) noexcept { return *peer.identity->member; }

}  // namespace pinion
