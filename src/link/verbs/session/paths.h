// The ways to one peer: which of our rails go with which of its own.
#pragma once

#include <bitset>
#include <span>
#include <vector>

#include "link/verbs/connect/connector.h"

namespace pinion::verbs {

class Paths {
 public:
  // `first` is the connection that began the session. Throws bad_alloc.
  Paths(Connector& connector, const Connection& first)
      : connector_(connector),
        first_(first),
        peer_rails_{first.peer},
        paths_(connector.routes().pair_with(peer_rails_, first.path())) {
    note_connected(first.path());
  }

  // The peer's rails never change, so only the first call counts. Throws bad_alloc.
  void learn(std::span<const Address> peer_rails) {
    if (peer_rails.size() <= peer_rails_.size() || peer_rails_.size() > 1) return;
    std::vector<Address> names(peer_rails.begin(), peer_rails.end());
    names.front() = first_.peer;
    paths_ = connector_.routes().pair_with(names, first_.path());
    peer_rails_ = std::move(names);
  }

  // Best first. The session is at home on the first.
  [[nodiscard]] std::span<const Path> all() const noexcept { return paths_; }
  [[nodiscard]] size_t peer_rail_count() const noexcept { return peer_rails_.size(); }
  [[nodiscard]] bool is_usable(Path path) const noexcept {
    return path.peer_rail < peer_rails_.size() &&
           connector_.routes().rails()[path.rail]->failure() == nullptr;
  }
  // Until then its address may lead to another node, or to another adapter of the right one.
  [[nodiscard]] bool has_connected(Path path) const noexcept { return connected_[bit_of(path)]; }
  void note_connected(Path path) noexcept { connected_[bit_of(path)] = true; }
  // The path must be usable. Throws bad_alloc.
  [[nodiscard]] Connection& dial(Purpose purpose, Path path, bool patient = false) const {
    return connector_.dial_for(first_, purpose, path.rail, peer_rails_[path.peer_rail], patient);
  }

 private:
  static size_t bit_of(Path path) noexcept { return path.rail * max_rails + path.peer_rail; }

  Connector& connector_;
  const Connection& first_;
  std::vector<Address> peer_rails_;
  std::vector<Path> paths_;
  std::bitset<max_rails * max_rails> connected_;
};

}  // namespace pinion::verbs
