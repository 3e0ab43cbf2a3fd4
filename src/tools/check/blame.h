// Finds the few ports that explain many bad pairs.
#pragma once

#include <string>
#include <vector>

namespace pinion::check {

// A test between two ports, which may be one and the same.
struct Meeting {
  std::string one, other;
  bool bad = false;
};

struct Blame {
  // One port; or two, if they met nobody who could tell them apart; or none, if every pair is bad.
  std::vector<std::string> ports;
  size_t bad_partners = 0, partners = 0;  // of the one port
  size_t example = 0;                     // the index of a bad meeting
};

std::vector<Blame> assign_blame(const std::vector<Meeting>& meetings);

}  // namespace pinion::check
