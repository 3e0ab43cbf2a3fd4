// The kernel's side of rdma_cm: the states of a connection, and the messages that move it between them.
#pragma once

#include "test/sim/fake/objects.h"

namespace pinion::sim {

// The room for private data in each message. What the sender left unused arrives as zeros.
inline constexpr size_t request_data_bytes = 56, reply_data_bytes = 196, reject_data_bytes = 148;
inline constexpr int reject_timeout = 4, reject_no_listener = 8, reject_stale = 10, reject_by_consumer = 28;

// One side's part of a handshake.
struct Offer {
  rdma_conn_param parameters{};  // without its pointer
  Bytes data;
  uint32_t psn = 0;
};

struct CmMessage {
  enum class Type : uint8_t { request, reply, ready, reject, disconnect, disconnected } type;
  uint64_t from = 0, to = 0;  // the serials of the two identifiers; `to` is 0 before a reply
  Address source, destination;
  Offer offer;
  int reason = 0;
  uint16_t lid = 0;  // of the destination, as the sender has it; 0 if it answers
};

struct CmEvent : Object, rdma_cm_event {
  static constexpr const char* name = "rdma_cm event";
  Bytes data;
  CmId* counted_on = nullptr;  // a connection request counts on its listener
};

struct EventChannel : Object, rdma_event_channel {
  static constexpr const char* name = "rdma_cm channel";
  Readiness readiness;
  Queue<std::shared_ptr<CmEvent>> events;
  int users = 0;
};

struct CmId : Object, rdma_cm_id {
  static constexpr const char* name = "rdma_cm identifier";
  enum class State : uint8_t {
    idle,
    listening,
    resolving,
    address_resolved,
    route_resolved,
    request_sent,
    request_received,
    reply_sent,
    reply_received,
    established,
    disconnect_sent,
    disconnect_received,
    ended
  };

  void on_process_death() override { abandon(); }
  void on_device_removal();
  // Tells the peer whatever the state calls for, and gives up the port.
  void abandon();
  void destroy();
  void leave_listener();
  void attach(EventChannel& events);
  void set_addresses(const Address& own, const Address& far);
  // Fills in route.path_rec, as the subnet manager would now.
  void set_path();
  void report(rdma_cm_event_type type, int status = 0, const Offer* offer = nullptr);
  void send(CmMessage::Type type, int reason = 0);
  // Enters `waiting`, and repeats the message for as long as that lasts or until the retries run out.
  void send_until_answered(CmMessage::Type type, State waiting);
  void end_after_timewait();
  void establish();
  void mark_queue_pair(bool awaiting_established);
  void receive(const CmMessage& message);

  State state = State::idle;
  Address local, remote;
  ibv_sa_path_rec path{};
  bool holds_port = false, is_passive = false;
  bool awaits_path = false;  // the subnet manager has given one, and its event is unread
  uint64_t remote_serial = 0;
  Offer own_offer, remote_offer;
  uint8_t ack_timeout = 19;  // older kernels' default on RoCE, which takes some 20 s to give up
  int unacknowledged_events = 0;
  int free_backlog = 0;
  std::map<uint64_t, uint64_t> children;  // of a listener: the serial of a request's sender, and ours for it
  uint64_t listener_serial = 0;

 private:
  void repeat(CmMessage::Type type, State waiting, int tries_left);
  void receive_request(const CmMessage& message);
};

CmId& create_cm_id(EventChannel& channel, void* context);

}  // namespace pinion::sim
