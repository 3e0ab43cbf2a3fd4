// An enabled endpoint's engine and lock, as its domain, address vector and helper thread keep them.
#pragma once

#include <span>

#include "core/progress_source.h"
#include "prov/wait/group_lock.h"

namespace pinion {

class Engine;

struct RunningEndpoint {
  Engine* engine = nullptr;
  ProgressSource* source = nullptr;  // drives the engine
  GroupLock* lock = nullptr;         // guards both

  bool operator==(const RunningEndpoint&) const = default;
};

// Calls `visit` on each engine, under one lock at a time.
template <class Visit>
void visit_engines(std::span<const RunningEndpoint> endpoints, Visit visit) {
  for (const RunningEndpoint& endpoint : endpoints) {
    const Guard guard(*endpoint.lock, Guard::visit);
    visit(*endpoint.engine);
  }
}

}  // namespace pinion
