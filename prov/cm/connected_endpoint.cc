#include "prov/cm/connected_endpoint.h"

#include "base/os/system.h"
#include "prov/objects/error_data.h"
#include "prov/objects/ops_tables.h"

namespace pinion {

ConnectedEndpoint::ConnectedEndpoint(Domain& domain, const fi_info& info, void* context)
    : Endpoint(domain, info, context, FI_EP_MSG), request_(ConnectionRequest::find(info.handle)) {
  static fi_ops_cm cm_ops = cm_table({.setname = Shim<&ConnectedEndpoint::rename>::call,
                                      .getname = Shim<&ConnectedEndpoint::get_name>::call,
                                      .getpeer = Shim<&ConnectedEndpoint::get_peer>::call,
                                      .connect = Shim<&ConnectedEndpoint::connect>::call,
                                      .accept = Shim<&ConnectedEndpoint::accept>::call,
                                      .shutdown = Shim<&ConnectedEndpoint::shutdown>::call});
  cm = &cm_ops;
  if (!request_) {
    PassiveEndpoint* passive = PassiveEndpoint::find(info.handle);
    require(passive != nullptr || info.handle == nullptr, FI_EINVAL,
            "the handle is neither a passive endpoint nor an open connection request");
    take_name(passive != nullptr ? passive->release_port() : source_of(info));
    return;
  }
  Address own = request_->listener_name;
  own.port = 0;
  take_name(own);
  try {
    request_->claim(name_);
    // Already, since a listener that closes sends the client here before the application accepts.
    const Guard guard(port().lock());
    token_ = request_->token;
    port().add(request_->client, *this);
  } catch (...) {
    Endpoint::release();
    throw;
  }
  // As with sockets, both sides see the listener's address as the server's.
  name_ = request_->listener_name;
}

int ConnectedEndpoint::rename(void* address, size_t length) {
  require(!request_, FI_EOPBADSTATE, "an endpoint for a connection request has its listener's name");
  return set_name(address, length);
}

void ConnectedEndpoint::take_name(const Address& wanted) {
  const Guard guard(domain().lock());
  require(engine() == nullptr, FI_EOPBADSTATE, "an enabled endpoint keeps its name");
  if (shared_port_ && name_ == wanted) return;
  // The old port is given up first only if it is in the way, so that a failure loses nothing otherwise.
  if (name_.port == wanted.port) shared_port_.reset();
  shared_port_ = ConnectionPort::find(domain(), wanted);
  name_ = shared_port_->name();
}

ProgressSource& ConnectedEndpoint::start_engine(Bindings bindings) {
  if (!events_ && domain().events() != nullptr) events_ = Use(*domain().events());
  require(static_cast<bool>(events_), FI_ENOEQ, "a connected endpoint needs an event queue");
  require(shared_port_ != nullptr, FI_EOPBADSTATE, "the endpoint has lost its port: call fi_setname");
  refuse_transmit(FI_ENOTCONN);
  return join_engine(port().engine().add_connected(bindings, shared_inbox()));
}

void ConnectedEndpoint::enable_with_events() {
  enable();
  if (attached_) return;
  events_->attach(port().source(), port().lock());
  attached_ = true;
}

int ConnectedEndpoint::control(int command, void* argument) {
  if (command != FI_ENABLE) return Endpoint::control(command, argument);
  enable_with_events();
  return 0;
}

void ConnectedEndpoint::on_stop() noexcept {
  if (state_ != State::idle && !request_) port().remove(peer_name_);
}

void ConnectedEndpoint::release() {
  if (attached_) events_->detach(port().source());
  if (request_) {
    request_->reject("");
    const Guard guard(port().lock());
    port().remove(request_->client);
    if (state_ == State::idle) port().engine().hang_up(request_->client);
  }
  Endpoint::release();
  if (events_) events_->forget(fid);
}

void ConnectedEndpoint::begin(State state, const Address& peer) {
  if (!request_) port().add(peer, *this);
  peer_name_ = peer;
  state_ = state;
  turn_to(peer);
}

void ConnectedEndpoint::turn_to(const Address& peer) {
  if (const int error = engine()->attach(member(), peer))
    fail(error, error, "there is no memory for the connection");
}

// A peer that cannot be reached is reported on the event queue, however soon that is known.
void ConnectedEndpoint::send(Notice::Type type, const std::string& data) {
  if (state_ == State::ended) return;
  const Address peer = member().peer->identity->address;
  if (const int error = port().send(peer, {type, token_, data, counts_remote_access()}))
    fail(error, error, "cannot reach " + peer.text() + ": " + error_text(error));
}

int ConnectedEndpoint::connect(const void* address, const void* data, size_t length) {
  auto listener = format_.read(address);
  if (!listener) throw Refusal(FI_EINVAL, "cannot connect to something that is not an address");
  require(!request_, FI_EOPBADSTATE, "an endpoint for a connection request can only accept");
  require(length <= max_connection_data_bytes, FI_EINVAL, "connection data exceeds FI_OPT_CM_DATA_SIZE");
  const std::string request = connection_data(data, length);
  enable_with_events();
  const Guard guard(lock_);
  require(state_ != State::connected, FI_EISCONN, "the endpoint is connected already");
  require(state_ == State::idle, FI_EOPBADSTATE, "an endpoint connects only once");
  token_ = random_u64();
  listener->connection = port().new_connection_number();
  begin(State::requesting, *listener);
  send(Notice::Type::request, request);
  guard.wake_sleepers();
  return 0;
}

int ConnectedEndpoint::accept(const void* data, size_t length) {
  require(request_ != nullptr, FI_EOPBADSTATE, "the endpoint was not opened for a connection request");
  std::string reply = connection_data(data, length);
  enable_with_events();
  {
    const Guard guard(lock_);
    require(state_ == State::idle, FI_EOPBADSTATE, "an endpoint accepts only once");
    // Now, since the client may answer, and another thread poll, as soon as the listener has handed over.
    accept_data_ = std::move(reply);
    begin(State::accepting, request_->client);
  }
  const bool handed_over = request_->hand_over();
  const Guard guard(lock_);
  if (!handed_over) end();
  require(handed_over, FI_EOPBADSTATE, "the connection request has been rejected");
  if (early_notice_) handle(request_->client, *early_notice_);
  if (state_ == State::accepting) send(Notice::Type::hello);
  guard.wake_sleepers();
  return 0;
}

int ConnectedEndpoint::shutdown(uint64_t flags) {
  if (flags != 0) return -FI_EBADFLAGS;
  flush_injects();
  const Guard guard(lock_);
  if (state_ == State::idle) return -FI_ENOTCONN;
  if (state_ == State::ended) return end(), 0;
  end();
  // Programs wait for this on their own side too, as the stock providers give it.
  events_->push_connection(FI_SHUTDOWN, fid, nullptr, "");
  guard.wake_sleepers();
  return 0;
}

int ConnectedEndpoint::get_peer(void* address, size_t* length) {
  const Guard guard(lock_);
  return state_ == State::idle ? -FI_ENOTCONN : format_.write(peer_name_, address, length);
}

bool ConnectedEndpoint::is_peer(const Address& address) const noexcept {
  return state_ != State::idle && state_ != State::ended &&
         member().peer->identity->address.identity() == address.identity();
}

bool ConnectedEndpoint::handle(const Address& from, const Notice& notice) {
  using Type = Notice::Type;
  if (state_ == State::ended || notice.token != token_) return is_peer(from);
  if (state_ == State::idle) {
    early_notice_ = notice;
  } else if (notice.type == Type::reject && state_ == State::requesting) {
    fail(FI_ECONNREFUSED, rejected_by_peer, notice.data);
  } else if ((notice.type == Type::handover || notice.type == Type::hello) && state_ == State::requesting) {
    // Either may come first.
    auto server =
        notice.type == Type::hello ? from : Address::from_sockaddr(notice.data.data(), notice.data.size());
    if (!server) return fail(FI_ECONNABORTED, FI_ECONNABORTED, "the listener sent a malformed answer"), true;
    server->connection = peer_name_.connection;
    state_ = State::handed_over;
    turn_to(*server);
    send(Type::ready);
  } else if (notice.type == Type::ready && state_ == State::accepting && is_peer(from)) {
    establish(notice);
    send(Type::accept, accept_data_);
  } else if (notice.type == Type::accept && state_ == State::handed_over && is_peer(from)) {
    establish(notice);
  }
  return true;
}

void ConnectedEndpoint::handle_loss(const Address& peer, int error, const std::string& reason) {
  if (state_ == State::idle) early_notice_.reset();
  if (!is_peer(peer)) return;
  if (state_ == State::connected) {
    end();
    events_->push_connection(FI_SHUTDOWN, fid, nullptr, "");
    return;
  }
  if (error == 0 || error == FI_ECONNRESET)
    error = state_ == State::accepting ? FI_ECONNABORTED : FI_ECONNREFUSED;
  fail(error, error, "cannot connect to " + peer_name_.text() + ": " + reason);
}

void ConnectedEndpoint::establish(const Notice& last) {
  if (last.counts_rma) Engine::send_rma_notices(member());
  state_ = State::connected;
  allow_transmit();
  events_->push_connection(FI_CONNECTED, fid, nullptr, last.data);
}

// New receives are still accepted, for the messages that arrived before.
void ConnectedEndpoint::end() {
  engine()->shut_down(member());
  state_ = State::ended;
  refuse_transmit(FI_ENOTCONN);
}

void ConnectedEndpoint::fail(int error, int provider_error, const std::string& data) {
  end();
  events_->push_error({&fid, fid.context, 0, error, provider_error}, data);
}

}  // namespace pinion
