#include "link/verbs/session/report.h"

#include <cstring>

namespace pinion::verbs {
namespace {

struct Counts {
  uint32_t received, dropped_rma;
};

struct RailName {
  std::array<uint8_t, 16> ip;
  uint16_t port;
  uint16_t ip_version;
};

static_assert(Report::max_bytes == sizeof(Counts) + max_rails * sizeof(RailName));

}  // namespace

size_t encode(const Report& report, std::span<std::byte, Report::max_bytes> data) noexcept {
  const Counts counts{report.received, report.dropped_rma};
  void* next = mempcpy(data.data(), &counts, sizeof counts);
  for (const Address& rail : report.rails) {
    const RailName name{rail.ip, rail.port, static_cast<uint16_t>(rail.family == AF_INET6 ? 6 : 4)};
    next = mempcpy(next, &name, sizeof name);
  }
  return static_cast<size_t>(static_cast<std::byte*>(next) - data.data());
}

std::optional<Report> decode_report(std::span<const std::byte> data) noexcept {
  Counts counts{};
  if (data.size() <= sizeof counts || data.size() > Report::max_bytes) return std::nullopt;
  std::memcpy(&counts, data.data(), sizeof counts);
  Report report{counts.received, counts.dropped_rma};
  for (data = data.subspan(sizeof counts); !data.empty(); data = data.subspan(sizeof(RailName))) {
    RailName name{};
    if (data.size() < sizeof name) return std::nullopt;
    std::memcpy(&name, data.data(), sizeof name);
    const Address rail{name.ip, name.port, static_cast<uint16_t>(name.ip_version == 6 ? AF_INET6 : AF_INET)};
    if ((name.ip_version != 4 && name.ip_version != 6) || rail.port == 0 || rail.is_wildcard())
      return std::nullopt;
    report.rails.push_back(rail);
  }
  return report;
}

}  // namespace pinion::verbs
