// How a large message is shared among rails. The sender pins it on several and gives a key for each, and the
// receiver reads the next piece on whichever rail has the fewest under way.
#pragma once

#include <boost/container/static_vector.hpp>

#include "link/verbs/session/session.h"

namespace pinion::verbs {

// A rail of the sender, and the buffer's key there.
struct RailKey {
  uint8_t rail;
  uint32_t rkey;
};
using OfferedRails = boost::container::static_vector<RailKey, max_stripes>;

// As Channel::expose. The key has a bit for each rail, and `rail_keys` has their rkeys in that order.
[[nodiscard]] bool expose_on_rails(LinkContext& context, const Session& session, iovec buffer,
                                   bool speculative, const Pin* hint, Exposure& exposure) noexcept;
[[nodiscard]] OfferedRails offered_rails(const RemoteBuffer& buffer) noexcept;

struct Stripe {
  ConnectedQp* qp;
  uint32_t rkey;
};

// As Channel::read, on one of `stripes`. `is_shared` says that more rails than these may join.
[[nodiscard]] ssize_t read_stripe(std::span<const Stripe> stripes, bool is_shared, iovec into, uint64_t from,
                                  const Pin* hint, uint64_t token) noexcept;

}  // namespace pinion::verbs
