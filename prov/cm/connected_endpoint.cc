#include "prov/cm/connected_endpoint.h"

#include "base/os/system.h"
#include "prov/objects/error_data.h"

namespace pinion {

ConnectedEndpoint::ConnectedEndpoint(Domain& domain, const fi_info& info, void* context)
    : Endpoint(domain, info, context, FI_EP_MSG), request_(ConnectionRequest::find(info.handle)) {
  static fi_ops_cm cm_ops{.size = sizeof(fi_ops_cm),
                          .setname = Shim<&ConnectedEndpoint::rename>::call,
                          .getname = Shim<&ConnectedEndpoint::get_name>::call,
                          .getpeer = Shim<&ConnectedEndpoint::get_peer>::call,
                          .connect = Shim<&ConnectedEndpoint::connect>::call,
                          .listen = unsupported,
                          .accept = Shim<&ConnectedEndpoint::accept>::call,
                          .reject = unsupported,
                          .shutdown = Shim<&ConnectedEndpoint::shutdown>::call,
                          .join = unsupported};
  cm = &cm_ops;
  if (!request_) {
    PassiveEndpoint* passive = PassiveEndpoint::find(info.handle);
    require(passive != nullptr || info.handle == nullptr, FI_EINVAL,
            "the handle is neither a passive endpoint nor an open connection request");
    open_links(passive != nullptr ? passive->release_port() : source_of(info));
    return;
  }
  Address own = request_->listener_name;
  own.port = 0;
  open_links(own);
  try {
    request_->claim(name_);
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

ProgressSource& ConnectedEndpoint::start_engine(Bindings bindings) {
  if (!events_ && domain().events() != nullptr) events_ = Use(*domain().events());
  require(static_cast<bool>(events_), FI_ENOEQ, "a connected endpoint needs an event queue");
  bindings.observer = observer();
  create_engine(peers_, bindings);
  drive(engine());
  refuse_transmit(FI_ENOTCONN);
  return *this;
}

void ConnectedEndpoint::enable_with_events() {
  enable();
  if (attached_) return;
  events_->attach(*this, lock_);
  attached_ = true;
}

int ConnectedEndpoint::control(int command, void* argument) {
  if (command != FI_ENABLE) return Endpoint::control(command, argument);
  enable_with_events();
  return 0;
}

void ConnectedEndpoint::release() {
  if (attached_) events_->detach(*this);
  if (request_) request_->reject("");
  Endpoint::release();
  if (events_) events_->forget(fid);
}

// A peer that cannot be reached is reported on the event queue, however soon that is known.
void ConnectedEndpoint::begin(State state, const Address& peer, const Notice& notice) {
  talk_to(peer);
  state_ = state;
  try {
    send(notice);
  } catch (const Error& error) {
    fail(error.code(), error.code(), "cannot reach " + peer.text() + ": " + error_text(error.code()));
  }
}

int ConnectedEndpoint::connect(const void* address, const void* data, size_t length) {
  const auto listener = format_.read(address);
  if (!listener) throw Refusal(FI_EINVAL, "cannot connect to something that is not an address");
  require(!request_, FI_EOPBADSTATE, "an endpoint for a connection request can only accept");
  require(length <= max_connection_data_bytes, FI_EINVAL, "connection data exceeds FI_OPT_CM_DATA_SIZE");
  const Notice notice{Notice::Type::request, random_u64(), connection_data(data, length)};
  enable_with_events();
  const Guard guard(lock_);
  require(state_ != State::connected, FI_EISCONN, "the endpoint is connected already");
  require(state_ == State::idle, FI_EOPBADSTATE, "an endpoint connects only once");
  token_ = notice.token;
  peer_name_ = *listener;
  begin(State::requesting, *listener, notice);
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
  }
  require(request_->hand_over(), FI_EOPBADSTATE, "the connection request has been rejected");
  const Guard guard(lock_);
  token_ = request_->token;
  peer_name_ = request_->client;
  accept_data_ = std::move(reply);
  begin(State::accepting, request_->client, {Notice::Type::hello, token_, ""});
  guard.wake_sleepers();
  return 0;
}

int ConnectedEndpoint::shutdown(uint64_t flags) {
  if (flags != 0) return -FI_EBADFLAGS;
  flush_injects();
  const Guard guard(lock_);
  if (state_ == State::idle) return -FI_ENOTCONN;
  if (state_ == State::ended) return end(), 0;
  shielded([this] {
    send({Notice::Type::shutdown, token_, ""});
    return 0;
  });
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

bool ConnectedEndpoint::is_peer(const Address& address) const noexcept { return peers_.find(address) == 0; }

void ConnectedEndpoint::handle(const Address& from, const Notice& notice) {
  using Type = Notice::Type;
  if (notice.type == Type::request) return tell(from, {Type::reject, notice.token, ""});
  if (state_ == State::idle || notice.token != token_) return;
  if (notice.type == Type::reject && state_ == State::requesting) {
    fail(FI_ECONNREFUSED, rejected_by_peer, notice.data);
  } else if (notice.type == Type::handover && state_ == State::requesting) {
    const auto server = Address::from_sockaddr(notice.data.data(), notice.data.size());
    if (!server) return fail(FI_ECONNABORTED, FI_ECONNABORTED, "the listener sent a malformed answer");
    begin(State::handed_over, *server, {Type::ready, token_, ""});
  } else if (notice.type == Type::ready && state_ == State::accepting) {
    send({Type::accept, token_, accept_data_});
    establish("");
  } else if (notice.type == Type::accept && state_ == State::handed_over) {
    establish(notice.data);
  } else if (notice.type == Type::shutdown) {
    handle_loss(from, 0, "the peer shut the connection down");
  }
}

void ConnectedEndpoint::handle_loss(const Address& peer, int error, const std::string& reason) {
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

void ConnectedEndpoint::establish(const std::string& data) {
  state_ = State::connected;
  allow_transmit();
  events_->push_connection(FI_CONNECTED, fid, nullptr, data);
}

// New receives are still accepted, for the messages that arrived before.
void ConnectedEndpoint::end() {
  // During the handshake nothing is under way, and the last notice may still be waiting for its connection.
  engine()->shut_down(state_ == State::connected ? 0 : FI_ADDR_NOTAVAIL);
  state_ = State::ended;
  refuse_transmit(FI_ENOTCONN);
  talk_to(std::nullopt);
}

void ConnectedEndpoint::fail(int error, int provider_error, const std::string& data) {
  end();
  events_->push_error({&fid, fid.context, 0, error, provider_error}, data);
}

}  // namespace pinion
