#include "tools/check/plan.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <set>

namespace pinion::check {
namespace {

using Pair = std::pair<uint32_t, uint32_t>;

struct NodeTurns {
  std::vector<uint32_t> members;
  size_t turn = 0;
  uint32_t pairs = 0;

  uint32_t next() { return members[turn++ % members.size()]; }
};

std::vector<NodeTurns> nodes_of(const std::vector<Member>& members) {
  std::map<std::string, size_t> places;
  std::vector<NodeTurns> nodes;
  for (uint32_t index = 0; index < members.size(); ++index) {
    const auto [place, added] = places.emplace(members[index].host, nodes.size());
    if (added) nodes.emplace_back();
    nodes[place->second].members.push_back(index);
  }
  return nodes;
}

// How far apart the nodes of a round's pairs are: neighbours first, then within a node, then spread evenly.
size_t stride_of(uint32_t round, size_t nodes) {
  if (nodes == 1 || round % 8 == 1) return 0;
  return 1 + static_cast<size_t>(std::fmod(round * std::numbers::phi, 1.0) * static_cast<double>(nodes - 1));
}

std::vector<Pair> sample_pairs(std::vector<NodeTurns> nodes, uint32_t limit) {
  std::vector<Pair> pairs;
  std::set<Pair> seen;
  for (uint32_t round = 0; round < 4 * limit; ++round) {
    const size_t stride = stride_of(round, nodes.size());
    for (size_t index = 0; index < nodes.size(); ++index) {
      NodeTurns& one = nodes[index];
      NodeTurns& other = nodes[(index + stride) % nodes.size()];
      // The first round is a ring, so that no node is left out.
      if (round > 0 && std::max(one.pairs, other.pairs) >= limit) continue;
      Pair pair{one.next(), other.next()};
      const auto is_new = [&] {
        return pair.first != pair.second && seen.insert(std::minmax(pair.first, pair.second)).second;
      };
      bool found = is_new();
      for (size_t tries = other.members.size(); !found && tries > 0; --tries) {
        pair.second = other.next();
        found = is_new();
      }
      if (!found) continue;
      pairs.push_back(pair);
      ++one.pairs;
      if (&other != &one) ++other.pairs;
    }
  }
  return pairs;
}

std::vector<std::optional<Rail>> match_to(const std::vector<Rail>& model, std::vector<Rail> rails) {
  std::vector<std::optional<Rail>> matched(model.size());
  for (const auto& [same_subnet, same_name] :
       {std::pair(true, true), {true, false}, {false, true}, {false, false}}) {
    for (size_t number = 0; number < model.size(); ++number) {
      const auto found =
          std::ranges::find_if(rails, [&, by_subnet = same_subnet, by_name = same_name](const Rail& rail) {
            return (!by_subnet || rail.subnet == model[number].subnet) &&
                   (!by_name || rail.name == model[number].name);
          });
      if (matched[number] || found == rails.end()) continue;
      matched[number] = *found;
      rails.erase(found);
    }
  }
  return matched;
}

}  // namespace

RailTable match_rails(const std::vector<Member>& members) {
  const auto richest =
      std::ranges::max_element(members, {}, [](const Member& each) { return each.rails.size(); });
  RailTable table;
  for (const Member& member : members) table.push_back(match_to(richest->rails, member.rails));
  return table;
}

std::vector<Pair> choose_pairs(const std::vector<Member>& members, uint32_t limit) {
  std::vector<NodeTurns> nodes = nodes_of(members);
  const bool too_many = std::ranges::any_of(nodes, [&](const NodeTurns& node) {
    const uint64_t own = node.members.size();
    return own * (own - 1) / 2 + own * (members.size() - own) > limit;
  });
  if (too_many) return sample_pairs(std::move(nodes), limit);
  std::vector<Pair> pairs;
  for (uint32_t distance = 1; distance < members.size(); ++distance) {
    for (uint32_t first = 0; first + distance < members.size(); ++first)
      pairs.emplace_back(first, first + distance);
  }
  return pairs;
}

void plan_tests(Run& run, uint32_t pairs_per_node) {
  const RailTable rails = match_rails(run.members);
  const bool one_node = nodes_of(run.members).size() == 1;
  for (const auto& [first, second] : choose_pairs(run.members, pairs_per_node)) {
    ++run.pairs;
    const Member& one = run.members[first];
    const Member& other = run.members[second];
    if (one.host == other.host && !one.verbs_only && !other.verbs_only) {
      run.tests.push_back({{Path::Kind::local}, {Side{first}, Side{second}}});
      // A run on one node has no other way to try its adapters.
      if (!one_node) continue;
    }
    size_t shared = 0;
    for (uint32_t number = 0; number < rails[first].size(); ++number) {
      if (!rails[first][number] || !rails[second][number]) continue;
      run.tests.push_back({{Path::Kind::rail, number},
                           {Side{first, rails[first][number]}, Side{second, rails[second][number]}}});
      ++shared;
    }
    if (shared > 1 && one.host != other.host)
      run.tests.push_back({{Path::Kind::all_rails}, {Side{first}, Side{second}}});
  }
}

}  // namespace pinion::check
