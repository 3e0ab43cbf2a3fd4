#include "link/verbs/session/stripes.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace pinion::verbs {
namespace {

constexpr size_t least_piece_bytes = size_t{64} << 10;
constexpr size_t least_striped_bytes = 4 * least_piece_bytes;
// Each piece has a completion, which shows that a slow queue pair has not stalled.
constexpr size_t most_piece_bytes = size_t{4} << 20;
// Pieces shrink toward the end, so that a slow rail finishes with the others.
constexpr size_t pieces_in_rest = 64;
constexpr uint32_t pieces_per_rail = 3;

size_t stripe_count(const LinkContext& context, const Session& session, size_t length) noexcept {
  if (length < least_striped_bytes) return 1;
  return std::min(
      {context.settings.rails.value_or(max_stripes), max_stripes, session.paths().peer_rail_count()});
}

}  // namespace

bool expose_on_rails(LinkContext& context, const Session& session, iovec buffer, bool speculative,
                     const Pin* hint, Exposure& exposure) noexcept {
  const auto [address, length] = buffer;
  constexpr Access access = Access::remote_read;
  Exposures::Pins pins;
  OfferedRails offered;
  exposure.length = length;
  const auto offer = [&](Rail& rail, bool only_if_cheap) {
    Pin pin;
    RegistrationCache& cache = rail.port.cache;
    if (rail.index == 0 && covers(hint, address, length, access)) {
      pin = *hint;
    } else if (is_device_memory(hint)) {
      return;
    } else if (only_if_cheap ? !cache.acquire_if_cheap(address, exposure.length, access, pin)
                             : cache.acquire_prefix(address, exposure.length, access, pin) != 0) {
      return;
    }
    exposure.length = std::min(exposure.length, pin.covered_from(address, access));
    offered.push_back({rail.index, pin.keys().rkey});
    pins.push_back(std::move(pin));
  };

  Rail& main = context.rails[session.last_path().rail];
  if (main.failure() == nullptr) offer(main, speculative);
  if (pins.empty()) return false;
  for (size_t index = 0; pins.size() < stripe_count(context, session, exposure.length); ++index) {
    if (index == context.rails.size()) break;
    Rail& rail = context.rails[index];
    if (&rail != &main && rail.failure() == nullptr && (rail.port.adapter.near || context.settings.rails))
      offer(rail, true);
  }
  for (const RailKey& key : offered) exposure.key |= uint64_t{1} << key.rail;
  for (const RailKey& key : offered)
    exposure.rail_keys[std::popcount(exposure.key % (uint64_t{1} << key.rail))] = key.rkey;
  return try_allocating([&] { exposure.handle = context.exposures.add(std::move(pins)); });
}

OfferedRails offered_rails(const RemoteBuffer& buffer) noexcept {
  OfferedRails offered;
  for (uint64_t rails = buffer.key % (uint64_t{1} << max_rails); rails != 0 && offered.size() < max_stripes;
       rails &= rails - 1) {
    offered.push_back({static_cast<uint8_t>(std::countr_zero(rails)), buffer.rail_keys[offered.size()]});
  }
  return offered;
}

ssize_t read_stripe(std::span<const Stripe> stripes, bool is_shared, iovec into, uint64_t from,
                    const Pin* hint, uint64_t token) noexcept {
  const auto load = [](const Stripe& stripe) { return stripe.qp->sends().transfers_in_flight(); };
  const Stripe& stripe = *std::ranges::min_element(stripes, {}, load);
  size_t bytes = most_piece_bytes;
  if (is_shared) {
    if (load(stripe) >= pieces_per_rail) return -FI_EAGAIN;
    bytes = std::clamp(into.iov_len / pieces_in_rest, least_piece_bytes, most_piece_bytes);
  }
  return stripe.qp->transfers().start_pinned(
      {{&into, 1}, Access::local_write, {from, stripe.rkey}, false, hint, token, bytes});
}

}  // namespace pinion::verbs
