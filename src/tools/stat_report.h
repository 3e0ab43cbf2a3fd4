// What `pinion stat` says about a snapshot.
#pragma once

#include <span>
#include <string>

#include "tools/finding.h"
#include "tools/snapshot.h"
#include "tools/text.h"

namespace pinion {

// Gravest first. One of them always says whether memory growth is a backlog, a pool, a leak or none.
Findings diagnose(const Snapshot& snapshot);

std::string process_text(const Snapshot& snapshot, const Style& style);
std::string process_list_text(std::span<const Snapshot> snapshots, const Style& style);
std::string prometheus_text(std::span<const Snapshot> snapshots);

}  // namespace pinion
