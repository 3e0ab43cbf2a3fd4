#include "prov/cm/passive_endpoint.h"

#include <map>
#include <set>

#include "prov/nic.h"
#include "prov/objects/endpoint.h"
#include "prov/objects/ops_tables.h"

namespace pinion {
namespace {

constexpr size_t default_backlog = 4096;

// The requests that have not been answered. Applications pass stale handles, so each is looked up here.
struct OpenRequests {
  std::mutex mutex;
  std::map<const fid*, std::shared_ptr<ConnectionRequest>> requests;
};

OpenRequests& open_requests() {
  static auto* requests = new OpenRequests;
  return *requests;
}

int close_request(fid* handle) noexcept {
  return shielded([&] {
    const auto request = ConnectionRequest::find(handle);
    return request && request->reject("") ? 0 : -FI_EINVAL;
  });
}

fi_ops request_ops{.size = sizeof(fi_ops),
                   .close = close_request,
                   .bind = unsupported,
                   .control = unsupported,
                   .ops_open = unsupported};

int get_option(fid* /*handle*/, int level, int name, void* value, size_t* length) noexcept {
  if (level != FI_OPT_ENDPOINT || name != FI_OPT_CM_DATA_SIZE) return -FI_ENOPROTOOPT;
  return give_option(max_connection_data_bytes, value, length);
}

int set_option(fid* /*handle*/, int /*level*/, int /*name*/, const void* /*value*/,
               size_t /*length*/) noexcept {
  return -FI_ENOPROTOOPT;
}

}  // namespace

// What a passive endpoint shares with its requests. It belongs to no domain, so it has a lock of its own.
class Listener final : public Handshake, public std::enable_shared_from_this<Listener> {
 public:
  Listener(const fi_info& info, fid& owner)
      : info_(copy_info(&info)),
        owner_(owner),
        settings_(read_settings()),
        nic_(std::in_place, info, settings_) {
    set_name(source_of(info));
  }

  // The other methods need it.
  [[nodiscard]] GroupLock& lock() noexcept { return lock_; }
  [[nodiscard]] const Address& name() const noexcept { return name_; }
  void set_backlog(size_t backlog) noexcept { backlog_ = backlog; }

  void set_name(const Address& wanted) {
    if (engine_ || !nic_) throw Refusal(FI_EOPBADSTATE, "a listening endpoint keeps its name");
    name_ = port_.reserve(*nic_, wanted);
  }

  void release_port() {
    require(!engine_, FI_EOPBADSTATE, "a listening endpoint keeps its name");
    port_.cancel();
  }

  void listen(Eq& events) {
    require(!engine_, FI_EOPBADSTATE, "the endpoint is listening already");
    engine_ = std::make_unique<Engine>(port_.take(), settings_, no_addresses_, regions_,
                                       Bindings{.observer = observer()});
    drive(engine_.get());
    events_ = &events;
  }

  // Tells the client where its server is or, given `rejection`, that there is none.
  void answer(ConnectionRequest& request, std::optional<std::string_view> rejection) {
    request.answered_ = true;
    request.rejected_ = rejection.has_value();
    pending_.erase(&request);
    {
      const std::lock_guard guard(open_requests().mutex);
      open_requests().requests.erase(&request);
    }
    if (rejection || !request.server_) {
      tell(request.client, {Notice::Type::reject, request.token, std::string(rejection.value_or(""))});
    } else {
      const sockaddr_storage server = request.server_->to_sockaddr();
      tell(request.client, {Notice::Type::handover, request.token,
                            connection_data(&server, request.server_->sockaddr_bytes())});
    }
  }

  void stop() {
    while (!pending_.empty()) answer(*ConnectionRequest::find(*pending_.begin()), std::nullopt);
    engine_.reset();
    port_.cancel();
    nic_.reset();
  }

 private:
  // A failure means that the client has gone, and is ignored.
  void tell(const Address& client, const Notice& notice) noexcept {
    shielded([&] { return send(client, notice); });
  }

  void handle(const Address& from, const Notice& notice) override {
    if (notice.type != Notice::Type::request) return;
    if (pending_.size() >= backlog_) return tell(from, {Notice::Type::reject, notice.token, ""});
    auto request = std::make_shared<ConnectionRequest>(shared_from_this(), from, notice.token, name_);
    InfoPtr info = copy_info(info_.get());
    info->handle = request.get();
    const AddressFormat format(info->addr_format);
    format.store(name_, info->src_addr, info->src_addrlen);
    format.store(from, info->dest_addr, info->dest_addrlen);
    {
      const std::lock_guard guard(open_requests().mutex);
      open_requests().requests.emplace(request.get(), request);
    }
    pending_.insert(request.get());
    events_->push_connection(FI_CONNREQ, owner_, std::move(info), notice.data);
  }

  // The server finds out when it accepts.
  void handle_loss(const Address& /*peer*/, int /*error*/, const std::string& /*reason*/) override {}

  GroupLock lock_;
  Address name_;
  size_t backlog_ = default_backlog;
  InfoPtr info_;
  fid& owner_;
  Eq* events_ = nullptr;
  Settings settings_;
  std::optional<OpenNic> nic_;
  AddressTable no_addresses_;
  RegionTable regions_;
  PortReservation port_;
  std::unique_ptr<Engine> engine_;
  std::set<const fid*> pending_;
};

ConnectionRequest::ConnectionRequest(std::shared_ptr<Listener> listener, const Address& from,
                                     uint64_t given_token, const Address& to)
    : fid{FI_CLASS_CONNREQ, nullptr, &request_ops},
      client(from),
      token(given_token),
      listener_name(to),
      listener_(std::move(listener)) {}

std::shared_ptr<ConnectionRequest> ConnectionRequest::find(const fid* handle) {
  const std::lock_guard guard(open_requests().mutex);
  const auto entry = open_requests().requests.find(handle);
  return entry != open_requests().requests.end() ? entry->second : nullptr;
}

void ConnectionRequest::claim(const Address& server) {
  const Guard guard(listener_->lock());
  require(!server_ && !answered_, FI_EINVAL, "another endpoint has taken this connection request");
  server_ = server;
}

bool ConnectionRequest::hand_over() {
  const Guard guard(listener_->lock());
  if (!answered_) listener_->answer(*this, std::nullopt);
  return !rejected_;
}

bool ConnectionRequest::reject(const std::string& data) {
  const Guard guard(listener_->lock());
  if (answered_) return false;
  listener_->answer(*this, data);
  return true;
}

PassiveEndpoint::PassiveEndpoint(Fabric& fabric, const fi_info& info, void* context)
    : FidObject(context), fabric_(fabric), format_(info.addr_format) {
  static fi_ops_ep endpoint_ops = endpoint_table({.getopt = get_option, .setopt = set_option});
  static fi_ops_cm cm_ops = cm_table({.setname = Shim<&PassiveEndpoint::set_name>::call,
                                      .getname = Shim<&PassiveEndpoint::get_name>::call,
                                      .listen = Shim<&PassiveEndpoint::listen>::call,
                                      .reject = Shim<&PassiveEndpoint::reject>::call});
  require(info.ep_attr != nullptr && info.ep_attr->type == FI_EP_MSG, FI_EINVAL,
          "a passive endpoint is of type FI_EP_MSG");
  ops = &endpoint_ops;
  cm = &cm_ops;
  listener_ = std::make_shared<Listener>(info, fid);
}

PassiveEndpoint* PassiveEndpoint::find(struct fid* handle) {
  return OpenObjects<PassiveEndpoint>::first(
      [handle](const PassiveEndpoint& open) { return &open.fid == handle; });
}

int PassiveEndpoint::bind(struct fid* other, uint64_t /*flags*/) {
  Eq* queue = Eq::from(other);
  require(queue != nullptr && !events_, FI_EINVAL,
          "a passive endpoint takes one event queue, and nothing else");
  events_ = Use(*queue);
  return 0;
}

int PassiveEndpoint::control(int command, void* argument) {
  if (command != FI_BACKLOG) return -FI_ENOSYS;
  const auto* backlog = static_cast<const int*>(argument);
  if (backlog == nullptr || *backlog <= 0) return -FI_EINVAL;
  const Guard guard(listener_->lock());
  listener_->set_backlog(*backlog);
  return 0;
}

Address PassiveEndpoint::release_port() {
  const Guard guard(listener_->lock());
  listener_->release_port();
  return listener_->name();
}

int PassiveEndpoint::set_name(void* address, size_t length) {
  const auto wanted = format_.read(address, length);
  if (!wanted) return -FI_EINVAL;
  const Guard guard(listener_->lock());
  listener_->set_name(*wanted);
  return 0;
}

int PassiveEndpoint::get_name(void* address, size_t* length) {
  const Guard guard(listener_->lock());
  return format_.write(listener_->name(), address, length);
}

int PassiveEndpoint::listen() {
  require(static_cast<bool>(events_), FI_ENOEQ, "a passive endpoint needs an event queue to listen");
  {
    const Guard guard(listener_->lock());
    listener_->listen(*events_);
  }
  events_->attach(*listener_, listener_->lock());
  return 0;
}

int PassiveEndpoint::reject(struct fid* handle, const void* data, size_t length) {
  const auto request = ConnectionRequest::find(handle);
  require(request && request->reject(connection_data(data, length)), FI_EINVAL,
          "the handle is not an open connection request");
  return 0;
}

void PassiveEndpoint::release() {
  if (events_) {
    events_->detach(*listener_);
    events_->forget(fid);
  }
  const Guard guard(listener_->lock());
  listener_->stop();
}

}  // namespace pinion
