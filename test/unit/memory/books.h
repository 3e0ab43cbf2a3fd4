// A cache over a registrar that only keeps the books.
#pragma once

#include "unit/memory/rig.h"

namespace pinion::test {

// Runs `body` in a child for which the cache sees this memlock limit, whatever its privileges.
Outcome with_memlock(size_t limit_bytes, const std::function<void()>& body,
                     std::vector<std::string> must_warn = {});
inline Outcome without_memlock(const std::function<void()>& body, std::vector<std::string> must_warn = {}) {
  return with_memlock(SIZE_MAX, body, std::move(must_warn));
}

struct Books {
  explicit Books(const Settings& settings) : cache(registrar, settings) {}
  explicit Books(size_t budget_bytes = 64 * mib) : Books(sized(budget_bytes)) {}

  static Settings sized(size_t budget_bytes) {
    Settings settings = with_monitor(MonitorChoice::external);
    settings.cache_max_bytes = budget_bytes;
    return settings;
  }

  Pin hold(Span buffer, Access access) {
    Pin pin;
    must(cache.acquire(buffer.data(), buffer.size(), access, pin));
    return pin;
  }

  // Pins the buffer piece by piece, as a rendezvous does, and returns the number of pieces.
  size_t send(Span buffer, Access access = Access::remote_read) {
    size_t pieces = 0;
    for (; !buffer.empty(); ++pieces) {
      Pin pin;
      if (pieces != 0 || !cache.acquire_if_cheap(buffer.data(), buffer.size(), access, pin))
        must(cache.acquire_prefix(buffer.data(), buffer.size(), access, pin));
      const Span piece = buffer.first(std::min(buffer.size(), pin.covered_from(buffer.data(), access)));
      if (piece.empty() ||
          !FakeRegistrar::record_of(pin.keys()).range.contains(Range::of(piece.data(), piece.size())))
        abandon("the pin does not cover what it says");
      buffer = buffer.subspan(piece.size());
    }
    return pieces;
  }

  FakeRegistrar registrar;
  RegistrationCache cache;
};

}  // namespace pinion::test
