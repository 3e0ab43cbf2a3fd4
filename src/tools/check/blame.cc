#include "tools/check/blame.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace pinion::check {
namespace {

struct Record {
  std::map<std::string, size_t> bad;  // partners that are not yet explained, each with a bad meeting
  std::set<std::string> good;
  size_t partners = 0;
};

using Records = std::map<std::string, Record>;

Records records_of(const std::vector<Meeting>& meetings) {
  Records records;
  for (size_t index = 0; index < meetings.size(); ++index) {
    const auto& [one, other, bad] = meetings[index];
    if (bad) {
      records[one].bad.emplace(other, index);
      records[other].bad.emplace(one, index);
    } else if (one != other) {  // talking to itself says nothing for a port's cable
      records[one].good.insert(other);
      records[other].good.insert(one);
    }
  }
  for (auto& [port, record] : records) {
    for (const auto& [partner, meeting] : record.bad) record.good.erase(partner);
    record.partners = record.bad.size() + record.good.size();
  }
  return records;
}

bool stands_out(const std::string& port, const Records& records) {
  const Record& record = records.at(port);
  if (record.bad.size() != 1) return record.bad.size() > record.good.size();
  const std::string& partner = record.bad.begin()->first;
  return partner == port || (record.good.empty() && !records.at(partner).good.empty());
}

}  // namespace

std::vector<Blame> assign_blame(const std::vector<Meeting>& meetings) {
  Records records = records_of(meetings);
  const auto is_all_bad = [](const auto& entry) { return entry.second.good.empty(); };
  // With three ports, a single bad one leaves the other two a good pair.
  if (records.size() > 2 && std::ranges::all_of(records, is_all_bad))
    return {{.example = records.begin()->second.bad.begin()->second}};

  std::vector<std::string> ports;
  for (const auto& [port, record] : records) ports.push_back(port);
  std::ranges::stable_sort(ports, std::greater{},
                           [&](const std::string& port) { return records[port].bad.size(); });
  std::vector<Blame> blames;
  for (const std::string& port : ports) {
    if (!stands_out(port, records)) continue;
    const std::map<std::string, size_t> bad = std::exchange(records[port].bad, {});
    blames.push_back({{port},
                      records[port].partners - records[port].good.size(),
                      records[port].partners,
                      bad.begin()->second});
    for (const auto& [partner, meeting] : bad) records[partner].bad.erase(port);
  }
  for (const auto& [port, record] : records) {
    for (const auto& [partner, meeting] : record.bad) {
      if (port < partner) blames.push_back({.ports = {port, partner}, .example = meeting});
      if (port == partner) blames.push_back({{port}, 1, record.partners, meeting});
    }
  }
  return blames;
}

}  // namespace pinion::check
