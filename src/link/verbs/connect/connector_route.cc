// The path of a dial: finding it with few queries to the subnet manager, and testing it when nobody answers.
#include <algorithm>

#include "base/error.h"
#include "base/os/system.h"
#include "link/verbs/connect/connector.h"

namespace pinion::verbs {
namespace {

// rdma_cm reports its own timeout before this.
constexpr uint64_t route_ns = 2500 * millisecond_ns;
// The kernel repeats a request after 4.3 s, so a knock that is lost once is still answered in time.
constexpr uint64_t knock_ns = 5 * second_ns;
constexpr uint64_t knock_interval_ns = 10 * second_ns;

// A path record cannot tell: on RoCE, the kernel leaves other data where the LIDs would be.
bool has_subnet_manager(const Connection& dial) noexcept {
  return dial.rail->port.device.capacity().has_subnet_manager;
}

}  // namespace

void Connector::await_route(Connection& dial) noexcept {
  table_.set_phase(dial, Phase::routing, now_ns() + route_ns);
  if (has_subnet_manager(dial)) return unrouted_.push_back(dial);
  if (const int error = resolve_route(*dial.id)) on_unresolved(dial, error);
}

// Dials to the processes of one node wait for the answer that the first of them has asked for.
void Connector::find_routes() noexcept {
  for (auto next = unrouted_.begin(); next != unrouted_.end();) {
    Connection& dial = *next++;
    const auto serves = [&dial](const Connection& other) {
      return PathCache::have_same_ends(*dial.id, *other.id);
    };
    if (std::ranges::any_of(querying_, serves)) continue;
    dial.wait_hook.unlink();
    if (paths_.apply(*dial.id)) continue;
    if (const int error = resolve_route(*dial.id)) {
      on_unresolved(dial, error);
    } else {
      querying_.push_back(dial);
      table_.set_phase(dial, Phase::routing, now_ns() + route_ns);
    }
  }
}

void Connector::on_route(Connection& dial) noexcept {
  if (dial.wait_hook.is_linked()) paths_.remember(*dial.id);
  dial.wait_hook.unlink();
  request(dial);
}

// The kernel turns every error answer into EINVAL, so BUSY cannot be told from "there is no such path".
void Connector::on_route_error(Connection& dial, int error) noexcept {
  const auto back_off = [&](Connection& each) {
    if (error != EINVAL) ++each.detours;
    retry(each, Obstacle::subnet_manager,
          {FI_EHOSTUNREACH,
           "the subnet manager gives no path to it: it is overloaded, or the partitions differ"});
  };
  // Otherwise they would all ask in turn, with no pause.
  for (auto next = unrouted_.begin(); next != unrouted_.end();) {
    Connection& other = *next++;
    if (&other != &dial && PathCache::have_same_ends(*dial.id, *other.id)) back_off(other);
  }
  back_off(dial);
}

// The kernel goes on repeating the request, and a new one would only join the end of a slow peer's backlog.
// So it is given up only if its path carries no knock either.
void Connector::on_overdue(Connection& dial) noexcept {
  if (dial.phase == Phase::routing) return on_route_error(dial, ETIMEDOUT);
  if (dial.phase != Phase::requested || dial.makes_one_attempt() || dial.knock) return on_silence(dial);
  Address door = dial.target;
  door.port = 0;
  if (const int error = resolve_address(dial, door, dial.knock)) return on_unresolved(dial, error);
  table_.set_phase(dial, Phase::requested, now_ns() + knock_ns);
}

// A knock that goes wrong is left to its deadline.
void Connector::handle_knock(Connection& dial, const CmEvent& event) noexcept {
  if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED) {
    if (!has_subnet_manager(dial) || !PathCache::copy(*dial.id, *dial.knock))
      std::ignore = resolve_route(*dial.knock);
  } else if (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
    std::ignore = send_knock(*dial.knock);
  } else if (event.type == RDMA_CM_EVENT_REJECTED) {
    dial.knock.reset();
    dial.node_answers = true;
    dial.clocks.restart(now_ns());
    table_.set_phase(dial, Phase::requested, now_ns() + knock_interval_ns);
  }
}

}  // namespace pinion::verbs
