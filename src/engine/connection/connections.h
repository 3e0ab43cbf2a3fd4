// The life of each peer's connection: choosing a link, opening, retiring and ending. It is the one place that
// fails all of a peer's requests. docs/protocol.md draws the phases.
#pragma once

#include <boost/container/static_vector.hpp>
#include <memory>
#include <span>
#include <vector>

#include "engine/completion/member.h"
#include "engine/flow/flow_control.h"
#include "engine/peer/peer_table.h"

namespace pinion {

class Connections {
 public:
  using Phase = ConnectionState::Phase;
  using LinkList = boost::container::static_vector<Link*, link_kind_count>;

  // `links` are in order of preference, and `holders` in the order in which their requests are failed.
  Connections(std::span<const std::unique_ptr<Link>> links, std::vector<RequestHolder*> holders,
              EndpointStats& stats, PeerTable& peers, Scheduler& scheduler, Outbox& outbox, FlowControl& flow,
              const Completions& completions);

  // The links on which anything can happen.
  [[nodiscard]] const LinkList& active_links() const noexcept { return active_links_; }

  // These three dial a peer that has no connection. The first two return 0 or a positive FI_E code.
  // An inject cannot hear later that its dial has failed, so its next try gets that error.
  [[nodiscard]] int connect_to_transmit(Peer& peer, bool unattended) noexcept;
  [[nodiscard]] int send_notice(Peer& peer, wire::Bytes notice) noexcept;
  // Receives that name a dead peer stay if it has restarted, and fail if not.
  void connect_to_receive(Peer& peer) noexcept;
  // An inject could not leave. If it was refused, only its next try can report a failure to connect.
  static void note_inject(Peer& peer, bool refused) noexcept {
    peer.connection.edit().inject_waiting = refused && peer.outbox->channel == nullptr;
  }
  static void forget_death(Peer& peer) noexcept { peer.connection.edit().dead = false; }

  // As LinkListener's.
  void on_opened(Channel& channel) noexcept;
  void on_closed(Channel& channel, int error, std::string_view reason) noexcept;

  // Closes an open connection. Its requests fail when the link has ended it. The reason is a literal.
  void fail_connection(Peer& peer, Failure failure) noexcept;
  // Closes one that may be in any phase, once its packets have left.
  void close(Peer& peer) noexcept;
  // Ends it, and fails its requests, before returning.
  void abort(Peer& peer, Failure failure) noexcept;
  // The same, but requests that have not begun move to a new connection.
  void abort_started(Peer& peer, Failure failure) noexcept;
  // Asks the peer to end it in good order, if nothing is under way.
  void retire_if_idle(Peer& peer) noexcept;
  // The same, unless the connection cannot be made again or a receive names the peer. Returns whether it
  // asked.
  bool give_up(Peer& peer) noexcept;
  // Like retire_if_idle, for a peer that has lost its index. It is freed once its connection has ended.
  void dismiss(Peer& peer) noexcept;
  // Makes it the one peer of a connected endpoint, in place of any other. The second leaves it none.
  void attach(Peer& peer, Member& member) noexcept;
  void detach(Member& member) noexcept;
  // For an endpoint that is closing. Both give false while a peer should still get a last packet.
  [[nodiscard]] static bool part(Peer& peer) noexcept;
  [[nodiscard]] bool say_goodbye_to_all() noexcept;

  // Packets.
  bool on_notice(Peer& peer, const wire::Prefix& header, wire::Bytes payload) noexcept;
  bool on_retire(Peer& peer, const wire::Prefix& header) noexcept;
  bool on_keep(Peer& peer, const wire::Prefix& header) noexcept;
  void on_goodbye(Peer& peer) noexcept {
    peer.connection->channel->peer_has_left = true;
    close(peer);
  }

 private:
  int connect(Peer& peer, size_t first_link = 0) noexcept;
  void count_traffic(Peer& peer) noexcept;
  void end(Peer& peer, Failure failure) noexcept;
  void suspect(Peer& first_context) noexcept;
  void fail_waiting(Peer& peer, Failure failure) noexcept;
  [[nodiscard]] bool may_part(const Peer& peer) const noexcept;
  void report_loss(const Peer& peer, Failure failure, bool mattered) const noexcept;

  LinkList active_links_;
  std::span<const std::unique_ptr<Link>> links_;
  std::vector<RequestHolder*> holders_;
  EndpointStats& stats_;
  PeerTable& peers_;
  Scheduler& scheduler_;
  Outbox& outbox_;
  FlowControl& flow_;
  const Completions& completions_;
};

}  // namespace pinion
