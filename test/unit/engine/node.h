// An engine on a network in memory, with all that it needs.
#pragma once

#include <memory>
#include <vector>

#include "engine/engine.h"
#include "test/unit/engine/memory_link.h"

namespace pinion::test {

using Data = std::vector<uint8_t>;

inline Address address_of(int node) {
  return {.ip = {198, 51, 100, static_cast<uint8_t>(node + 1)}, .port = 1000, .family = AF_INET};
}

struct Node {
  Node(MemoryNetwork& network, int self, const Settings& settings, int nodes = 2) {
    for (int node = 0; node < nodes; ++node) addresses.insert(address_of(node));
    LinkSet links{address_of(self)};
    links.links.push_back(std::make_unique<MemoryLink>(network, links.name));
    link = static_cast<MemoryLink*>(links.links.back().get());
    engine =
        std::make_unique<Engine>(std::move(links), settings, addresses, regions, Bindings{&queue, &queue});
  }

  void poll() {
    engine->progress();
    while (!queue.empty()) {
      done.push_back(queue.ready() != 0 ? FailedCompletion{queue.pop()} : *queue.pop_failure());
    }
  }

  AddressTable addresses;
  RegionTable regions;
  CompletionQueue queue{0};
  MemoryLink* link;
  std::unique_ptr<Engine> engine;
  std::vector<FailedCompletion> done;
};

}  // namespace pinion::test
