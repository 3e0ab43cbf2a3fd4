#include "link/verbs/connect/routes.h"

#include <algorithm>

namespace pinion::verbs {
namespace {

// Each is dialled while a peer is unreachable.
constexpr size_t max_paths = 16;

bool are_alike(const Address& a, const Address& b) noexcept {
  return a.family == b.family && a.is_link_local() == b.is_link_local();
}

}  // namespace

std::optional<Address> address_like(const Adapter& port, const Address& like) noexcept {
  const auto found = std::ranges::find_if(port.addresses, [&](auto& own) { return are_alike(own, like); });
  if (found == port.addresses.end()) return std::nullopt;
  return Address{.ip = found->ip, .family = found->family, .scope = found->scope};
}

std::optional<Address> Routes::source_for(const Rail& rail, const Address& target) noexcept {
  if (!are_alike(rail.name, target)) return address_like(rail.port.adapter, target);
  Address source = rail.name;
  source.port = 0;
  return source;
}

bool Routes::reach(const Address& peer) const noexcept {
  const Rail& home = *rails_.front();
  const Address target = target_for(peer);
  return peer.identity() != home.name.identity() && !target.is_loopback() && !target.is_wildcard() &&
         source_for(home, target);
}

Address Routes::target_for(const Address& peer) const noexcept {
  Address neighbour = rails_.front()->name;
  neighbour.port = peer.port;
  neighbour.connection = peer.connection;
  Address target = neighbour.identity() == peer.identity() ? neighbour : peer;
  // The scope that came with a name is an interface of the peer's node.
  if (const std::optional<Address> source = source_for(*rails_.front(), target)) target.scope = source->scope;
  return target;
}

Routes::Choice Routes::rails_to(const Address& target) const noexcept {
  Choice choice;
  std::ranges::copy_if(rails_, std::back_inserter(choice),
                       [&](const Rail* rail) { return rail->reaches_directly(target); });
  return choice.empty() ? Choice(rails_.begin(), rails_.end()) : choice;
}

bool Routes::share_subnet_of(const Address& target) const noexcept {
  return std::ranges::count_if(rails_, [&](const Rail* rail) { return rail->reaches_directly(target); }) > 1;
}

Rail* Routes::rail_for(const Address& target, uint32_t attempt) const noexcept {
  Choice choice = rails_to(target);
  choice.erase(std::remove_if(choice.begin(), choice.end(), std::mem_fn(&Rail::failure)), choice.end());
  return choice.empty() ? nullptr : choice[attempt % choice.size()];
}

// Each of the peer's rails first gets a rail of ours to itself, as far as they go. The other pairs come last:
// they are the only way round a failure on each node.
std::vector<Path> Routes::pair_with(std::span<const Address> peer_rails, Path first) const {
  std::vector<Path> paths{first};
  const auto uses = [&paths](const Rail* rail) {
    return std::ranges::count(paths, rail->index, &Path::rail);
  };
  for (size_t far = 0; far < peer_rails.size(); ++far) {
    if (far == first.peer_rail) continue;
    const Choice choice = rails_to(peer_rails[far]);
    paths.push_back({(*std::ranges::min_element(choice, {}, uses))->index, static_cast<uint8_t>(far)});
  }
  for (size_t far = 0; far < peer_rails.size(); ++far) {
    for (const Rail* rail : rails_to(peer_rails[far])) {
      const Path path{rail->index, static_cast<uint8_t>(far)};
      if (paths.size() < max_paths && std::ranges::count(paths, path) == 0) paths.push_back(path);
    }
  }
  return paths;
}

}  // namespace pinion::verbs
