// What one side tells the other about their session. It travels as a send with immediate data, which tells it
// from the listener's packets, and is neither counted nor repeated. docs/failover.md has the layout.
#pragma once

#include <boost/container/static_vector.hpp>
#include <cstddef>
#include <optional>
#include <span>

#include "base/address.h"
#include "observe/stats.h"

namespace pinion::verbs {

struct Report {
  static constexpr size_t max_bytes = 8 + 20 * max_rails;

  uint32_t received = 0;     // packets, over the whole session, modulo 2^32
  uint32_t dropped_rma = 0;  // the serial of the last connection for RMA that the sender has given up, or 0
  boost::container::static_vector<Address, max_rails> rails;  // where the sender listens, its home rail first

  friend bool operator==(const Report&, const Report&) = default;
};

// Returns the bytes used.
size_t encode(const Report& report, std::span<std::byte, Report::max_bytes> data) noexcept;
[[nodiscard]] std::optional<Report> decode_report(std::span<const std::byte> data) noexcept;

}  // namespace pinion::verbs
