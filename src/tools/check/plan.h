// Which pairs of members are tested, and on which paths.
#pragma once

#include <utility>

#include "tools/check/model.h"

namespace pinion::check {

// For each member, its rail under each of the run's numbers. Nodes may name and order their rails
// differently.
using RailTable = std::vector<std::vector<std::optional<Rail>>>;
RailTable match_rails(const std::vector<Member>& members);

// All pairs, if that puts no node into more than `limit` of them. Otherwise a sample in which each node meets
// near and distant ones, and its members take turns.
std::vector<std::pair<uint32_t, uint32_t>> choose_pairs(const std::vector<Member>& members, uint32_t limit);

// Fills in `tests` and `pairs`.
void plan_tests(Run& run, uint32_t pairs_per_node);

}  // namespace pinion::check
