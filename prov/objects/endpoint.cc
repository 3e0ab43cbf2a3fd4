#include "prov/objects/endpoint.h"

#include <rdma/fi_collective.h>

#include <cstring>

#include "base/os/system.h"
#include "observe/trace.h"
#include "prov/objects/ops_tables.h"
#include "prov/objects/shared_context.h"
#include "prov/traffic_class.h"

namespace pinion {
namespace {

// Options of API 1.18 to 1.21, which the headers of this build may not know.
enum NewerOption : uint8_t {
  cuda_api_permitted = 10,
  shared_memory_permitted,
  max_msg_size,
  max_tagged_size,
  max_rma_size,
  max_atomic_size,
  inject_msg_size,
  inject_tagged_size,
  inject_rma_size,
  inject_atomic_size,
};

std::optional<size_t> limit_named(int option) noexcept {
  if (option >= max_msg_size && option <= max_rma_size) return max_message_bytes;
  if (option == max_atomic_size) return max_atomic_bytes;
  if (option >= inject_msg_size && option <= inject_atomic_size) return max_inject_bytes;
  return std::nullopt;
}

bool is_one_context(size_t count) noexcept { return count <= 1 || count == FI_SHARED_CONTEXT; }

// Whether nobody would ever dial it, so that it needs no port of its own.
bool only_transmits_through_context(const fi_info& info) noexcept {
  const uint64_t caps = with_implied_modifiers(info.caps);
  const bool gets_messages = (caps & message_caps) != 0 && (caps & FI_RECV) != 0;
  return info.ep_attr != nullptr && info.ep_attr->tx_ctx_cnt == FI_SHARED_CONTEXT &&
         (caps & (message_caps | memory_caps)) != 0 && !gets_messages &&
         (caps & (FI_REMOTE_READ | FI_REMOTE_WRITE)) == 0;
}

fi_ops_collective no_collectives{.size = offsetof(fi_ops_collective, msg) + sizeof(void*),
                                 .barrier = unsupported,
                                 .broadcast = unsupported,
                                 .alltoall = unsupported,
                                 .allreduce = unsupported,
                                 .allgather = unsupported,
                                 .reduce_scatter = unsupported,
                                 .reduce = unsupported,
                                 .scatter = unsupported,
                                 .gather = unsupported,
                                 .msg = unsupported};

}  // namespace

int give_option(size_t option, void* value, size_t* length) noexcept {
  if (length == nullptr) return -FI_EINVAL;
  if (std::exchange(*length, sizeof option) < sizeof option) return -FI_ETOOSMALL;
  if (value == nullptr) return -FI_EINVAL;
  std::memcpy(value, &option, sizeof option);
  return 0;
}

Endpoint::Endpoint(Domain& domain, const fi_info& info, void* context, fi_ep_type type)
    : FidObject(context),
      format_(info.addr_format != FI_FORMAT_UNSPEC ? AddressFormat(info.addr_format)
                                                   : domain.address_format()),
      destination_mask_(type == FI_EP_RDM ? ~fi_addr_t{0} : 0),
      any_source_(type == FI_EP_RDM && (info.caps & FI_DIRECTED_RECV) != 0 ? 0 : FI_ADDR_UNSPEC),
      counts_rma_((info.caps & FI_RMA_EVENT) != 0),
      source_errors_((info.caps & FI_SOURCE_ERR) != 0),
      domain_(domain) {
  static fi_ops_ep endpoint_ops = endpoint_table({.cancel = Shim<&Endpoint::cancel>::call,
                                                  .getopt = Shim<&Endpoint::get_option>::call,
                                                  .setopt = Shim<&Endpoint::set_option>::call});
  static fi_ops_cm cm_ops =
      cm_table({.setname = Shim<&Endpoint::set_name>::call, .getname = Shim<&Endpoint::get_name>::call});
  require((info.caps & ~all_caps) == 0, FI_EINVAL, "the endpoint asks for capabilities that are not offered");
  domain.device_memory().serve(info);
  if (info.ep_attr != nullptr) {
    require(info.ep_attr->type == type || info.ep_attr->type == FI_EP_UNSPEC, FI_EINVAL,
            "endpoints are FI_EP_RDM or FI_EP_MSG");
    require(is_one_context(info.ep_attr->tx_ctx_cnt) && is_one_context(info.ep_attr->rx_ctx_cnt), FI_EINVAL,
            "an endpoint has one context for each direction: use fi_scalable_ep for more");
  }
  if (info.tx_attr != nullptr) tos_ = tos_for(info.tx_attr->tclass, domain.settings());
  if (info.tx_attr != nullptr) orders_ = info.tx_attr->msg_order;
  if (info.tx_attr != nullptr) transmit_.defaults = info.tx_attr->op_flags & transmit_op_flags;
  if (info.rx_attr != nullptr) receive_.defaults = info.rx_attr->op_flags & receive_op_flags;
  const bool has_primary = (info.caps & (message_caps | memory_caps)) != 0;
  const uint64_t caps = with_implied_modifiers(info.caps | (has_primary ? 0 : message_caps));
  transmit_.capable = (caps & (FI_SEND | FI_READ | FI_WRITE)) != 0;
  receive_.capable = (caps & FI_RECV) != 0;
  ops = &endpoint_ops;
  cm = &cm_ops;
  msg = &message_ops;
  tagged = &tagged_ops;
  rma = &rma_ops;
  atomic = &atomic_ops;
  collective = &no_collectives;
}

Endpoint::Endpoint(Domain& domain, const fi_info& info, void* context)
    : Endpoint(domain, info, context, FI_EP_RDM) {
  const Address wanted = source_of(info);
  if (wanted.port != 0 || !only_transmits_through_context(info)) {
    Endpoint::take_name(wanted);
  } else {
    name_ = domain.nic().source_for(wanted);
    deferred_source_ = wanted;
  }
}

Endpoint::~Endpoint() = default;

void Endpoint::take_name(const Address& wanted) {
  const Guard domain_guard(domain_->lock());
  const Guard guard(lock_);
  require(!engine_, FI_EOPBADSTATE, "an enabled endpoint keeps its name");
  name_ = port_.reserve(domain_->nic(), wanted);
  deferred_source_.reset();
  require(permits_shared_memory_ || turn_off_shared_memory(*port_.links()), FI_EADDRNOTAVAIL,
          "without shared memory, the endpoint needs an address of its adapter");
}

int Endpoint::set_name(void* address, size_t length) {
  const auto wanted = format_.read(address, length);
  if (!wanted) return -FI_EINVAL;
  take_name(*wanted);
  return 0;
}

int Endpoint::get_name(void* address, size_t* length) {
  if (deferred_source_) take_name(*deferred_source_);
  return format_.write(name_, address, length);
}

int Endpoint::bind(struct fid* other, uint64_t flags) {
  const Guard guard(domain_->lock());
  if (const auto* shared = SharedTransmitContext::from(other)) return bind_transmit_context(*shared), 0;
  if (engine_) {
    Cntr* counter = Cntr::from(other);
    require(counter != nullptr, FI_EOPBADSTATE, "only a counter can be bound to an enabled endpoint");
    bind_late_counter(*counter, flags);
  } else if (Cq* queue = Cq::from(other)) {
    bind_queue(*queue, flags);
  } else if (Cntr* counter = Cntr::from(other)) {
    bind_counter(*counter, flags);
  } else if (Av* addresses = Av::from(other)) {
    require(&addresses->domain() == domain_.get(), FI_EDOMAIN, "the address vector is another domain's");
    require(!addresses_, FI_EINVAL, "the endpoint has an address vector already");
    addresses_ = Use(*addresses);
  } else if (SharedReceiveContext* shared = SharedReceiveContext::from(other)) {
    bind_receive_context(*shared);
  } else {
    Eq* events = Eq::from(other);
    require(events != nullptr, FI_EINVAL, "that object cannot be bound to an endpoint");
    require(!events_, FI_EINVAL, "the endpoint has an event queue already");
    events_ = Use(*events);
  }
  return 0;
}

// Sandia OpenSHMEM binds one to an endpoint that is enabled already, which then keeps its own links.
void Endpoint::bind_transmit_context(const SharedTransmitContext& shared) {
  require(shared.belongs_to(*domain_), FI_EDOMAIN, "the transmit context is another domain's");
  require(transmit_context_ == nullptr, FI_EINVAL, "the endpoint has a shared transmit context already");
  transmit_context_ = &shared;
}

void Endpoint::bind_receive_context(SharedReceiveContext& shared) {
  require(&shared.domain() == domain_.get(), FI_EDOMAIN, "the receive context is another domain's");
  require(!receive_context_, FI_EINVAL, "the endpoint has a shared receive context already");
  receive_context_ = Use(shared);
}

void Endpoint::bind_queue(Cq& queue, uint64_t flags) {
  require(&queue.domain() == domain_.get(), FI_EDOMAIN, "the completion queue is another domain's");
  const bool transmits = (flags & FI_TRANSMIT) != 0;
  const bool receives = (flags & FI_RECV) != 0;
  require((transmits || receives) && (flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) == 0,
          FI_EBADFLAGS, "a completion queue is bound for FI_TRANSMIT, FI_RECV or both");
  require(!(transmits && transmit_.queue) && !(receives && receive_.queue), FI_EINVAL,
          "the endpoint has a completion queue for that direction already");
  for (Direction* direction : {transmits ? &transmit_ : nullptr, receives ? &receive_ : nullptr}) {
    if (direction == nullptr) continue;
    direction->queue = Use(queue);
    direction->forced = (flags & FI_SELECTIVE_COMPLETION) != 0 ? 0 : FI_COMPLETION;
  }
}

void Endpoint::check_counter(const Cntr& counter, uint64_t flags) const {
  require(&counter.domain() == domain_.get(), FI_EDOMAIN, "the counter is another domain's");
  require((flags & ~(message_modifiers | memory_modifiers)) == 0, FI_EBADFLAGS,
          "unknown flags for a counter");
  for (size_t i = 0; i < counters_.size(); ++i) {
    require((flags & counter_roles[i].flag) == 0 || !counters_[i], FI_EINVAL,
            "the endpoint has a counter for those operations already");
  }
}

void Endpoint::bind_counter(Cntr& counter, uint64_t flags) {
  check_counter(counter, flags);
  for (size_t i = 0; i < counters_.size(); ++i) {
    if ((flags & counter_roles[i].flag) != 0) counters_[i] = Use(counter);
  }
  if ((flags & FI_SEND) != 0) counts_sends_ = true;
}

// fi_endpoint(3) does not allow it, but Sandia OpenSHMEM does it. It counts what ends from now on.
void Endpoint::bind_late_counter(Cntr& counter, uint64_t flags) {
  check_counter(counter, flags);
  // Peers learn whether to report their RMA as they connect.
  require((flags & (FI_REMOTE_READ | FI_REMOTE_WRITE)) == 0 || counts_rma_, FI_EOPBADSTATE,
          "without FI_RMA_EVENT, a counter of remote accesses must be bound before fi_enable");
  if (flags == 0) return;
  lock_.join(counter.lock());
  const Guard guard(lock_, Guard::visit);
  attach(counter, *source_);
  bind_counter(counter, flags);
  for (const CounterRole& role : counter_roles) {
    if ((flags & role.flag) != 0) member_->completions.bind(role.binding, counter.counter());
  }
  guard.wake_sleepers();
}

Bindings Endpoint::bindings() const {
  Bindings bound{.source_errors = source_errors_};
  if (transmit_.queue) bound.transmit_queue = &transmit_.queue->queue();
  if (receive_.queue) bound.receive_queue = &receive_.queue->queue();
  for (size_t i = 0; i < counters_.size(); ++i) {
    if (counters_[i]) bound.*counter_roles[i].binding = &counters_[i]->counter();
  }
  if (receive_context_) bound.receive_flags = receive_.forced;
  const bool counts_transmits = bound.sends != nullptr || bound.writes != nullptr || bound.reads != nullptr;
  require(!transmit_.capable || transmit_.queue || counts_transmits, FI_ENOCQ,
          "the endpoint needs a completion queue for FI_TRANSMIT");
  require(!receive_.capable || receive_.queue || bound.receives != nullptr, FI_ENOCQ,
          "the endpoint needs a completion queue for FI_RECV");
  return bound;
}

std::vector<Waitable*> Endpoint::waitables() const {
  std::vector<Waitable*> all{transmit_.queue.get(), receive_.queue.get()};
  for (const Use<Cntr>& counter : counters_) all.push_back(counter.get());
  std::erase(all, nullptr);
  return all;
}

bool Endpoint::counts_remote_access() const noexcept {
  for (size_t i = 0; i < counters_.size(); ++i) {
    if (counters_[i] && (counter_roles[i].flag & (FI_REMOTE_WRITE | FI_REMOTE_READ)) != 0) return true;
  }
  return counts_rma_;
}

Inbox* Endpoint::shared_inbox() const noexcept {
  return receive_context_ ? &receive_context_->engine()->inbox() : nullptr;
}

// A connected endpoint ignores an address vector.
Av* Endpoint::addresses_in_use() const noexcept {
  return destination_mask_ != 0 ? addresses_.get() : nullptr;
}

ProgressSource& Endpoint::create_engine(LinkSet links, const AddressTable& addresses,
                                        const Bindings& bindings) {
  if (counts_remote_access()) {
    for (const auto& link : links.links) link->request_rma_notices();
  }
  own_engine_ = std::make_unique<Engine>(std::move(links), domain_->settings(), addresses, domain_->regions(),
                                         bindings);
  engine_ = own_engine_.get();
  member_ = &engine_->member();
  if (receive_context_) engine_->share_receives_of(*receive_context_->engine());
  return *engine_;
}

ProgressSource& Endpoint::join_engine(Member& member) noexcept {
  engine_ = &shared_port_->engine();
  member_ = &member;
  return shared_port_->source();
}

// For an endpoint that has put off opening its links.
void Endpoint::choose_port() {
  const Address wanted = *deferred_source_;
  if (transmit_context_ != nullptr && addresses_) {
    shared_port_ = domain_->shared_ports().find({name_, transmit_context_, addresses_.get()}, [&] {
      return std::make_shared<SharedPort>(*domain_, domain_->nic().open_links(wanted), *addresses_);
    });
    name_ = shared_port_->name();
  } else {
    name_ = port_.reserve(domain_->nic(), wanted);
  }
  deferred_source_.reset();
}

ProgressSource& Endpoint::start_engine(Bindings bindings) {
  require(static_cast<bool>(addresses_), FI_ENOAV, "the endpoint needs an address vector");
  ProgressSource& source = shared_port_ ? join_engine(shared_port_->engine().add_transmitter(bindings))
                                        : create_engine(port_.take(tos_), addresses_->table(), bindings);
  allow_transmit();
  return source;
}

void Endpoint::become_context_of(Endpoint& parent, uint64_t side) {
  (side == FI_RECV ? transmit_ : receive_).capable = false;
  const Guard guard(parent.lock_);
  name_ = parent.name_;
  min_multi_receive_bytes_ = parent.min_multi_receive_bytes_;
  lowered_limits_ = parent.lowered_limits_;
}

void Endpoint::allow_transmit() noexcept {
  refuse_transmit(FI_EOPNOTSUPP);
  if (transmit_.capable) transmit_.engine = engine_;
}

void Endpoint::enable() {
  const Guard domain_guard(domain_->lock());
  if (engine_) return;
  const Bindings bound = bindings();
  if (receive_context_) receive_context_->check_addresses(addresses_in_use());
  if (deferred_source_) choose_port();
  const std::vector<Waitable*> readers = waitables();
  for (Waitable* reader : readers) lock_.join(reader->lock());
  if (shared_port_) lock_.join(shared_port_->lock());
  if (receive_context_) lock_.join(receive_context_->lock());
  domain_->prepare_for(lock_);
  const Guard guard(lock_, Guard::visit);
  source_ = &start_engine(bound);
  try {
    for (Waitable* reader : readers) attach(*reader, *source_);
    if (own_engine_ && addresses_) addresses_->attach(running());
    if (own_engine_) domain_->attach(running());
    if (receive_context_) {
      receive_context_->add(*this, addresses_in_use(), bound);
      if (receive_.queue) attach(*receive_.queue, *receive_context_->engine());  // for its timers
    }
  } catch (...) {
    stop_engine();
    throw;
  }
  inbox_ = has_shared_inbox(*member_) ? nullptr : member_->inbox;
  if (inbox_ != nullptr) inbox_->min_multi_receive_bytes = min_multi_receive_bytes_;
  engine_->require_orders(orders_);
  for (Direction* direction : {&transmit_, &receive_})
    direction->flags = direction->defaults | direction->forced;
  receive_.refusal = -FI_EOPNOTSUPP;
  if (receive_.capable && inbox_ != nullptr) receive_.engine = engine_;
  guard.wake_sleepers();
}

void Endpoint::attach(Waitable& reader, ProgressSource& source) {
  attachments_.emplace_back(&reader, &source);
  reader.attach(source);
}

void Endpoint::stop_engine() {
  on_stop();
  refuse_transmit(FI_EOPBADSTATE);
  for (const auto& [reader, source] : std::exchange(attachments_, {})) reader->detach(*source);
  if (own_engine_) domain_->detach(running());
  if (own_engine_ && addresses_) addresses_->detach(running());
  // The port of a transmit context prints its own.
  if (domain_->settings().stats && (own_engine_ || addresses_in_use() == nullptr))
    print_summary(engine_->stats(*member_));
  own_engine_ ? own_engine_.reset() : leave_engine();
  if (receive_context_) receive_context_->remove(*this);
  engine_ = nullptr;
}

// The lock is let go between polls, since the receiver may be in this group and need its helper.
void Endpoint::flush_injects() {
  Deadline stalled(inject_patience);
  for (size_t before = 0;; pause_briefly()) {
    const Guard guard(lock_, Guard::visit);
    if (engine_ && engine_->queued_inject_bytes(*member_) != 0) source_->progress();
    const size_t left = engine_ ? engine_->queued_inject_bytes(*member_) : 0;
    if (left == 0) return;
    if (std::exchange(before, left) != left) stalled = Deadline(inject_patience);
    if (!stalled.passed()) continue;
    PINION_WARN("injected messages are dropped, since their receiver has taken none for {} s",
                inject_patience.count());
    return;
  }
}

void Endpoint::release() {
  flush_injects();
  const Guard domain_guard(domain_->lock());
  {
    const Guard guard(lock_, Guard::visit);
    if (engine_) stop_engine();
    port_.cancel();
    guard.wake_sleepers();
  }
  shared_port_.reset();
}

int Endpoint::control(int command, void* argument) {
  if (command == FI_GETOPSFLAG || command == FI_SETOPSFLAG) {
    return change_flags(command, static_cast<uint64_t*>(argument));
  }
  if (command != FI_ENABLE) return -FI_ENOSYS;
  enable();
  return 0;
}

int Endpoint::change_flags(int command, uint64_t* flags) {
  constexpr uint64_t sides = FI_TRANSMIT | FI_RECV;
  if (flags == nullptr || !std::has_single_bit(*flags & sides)) return -FI_EINVAL;
  const bool transmits = (*flags & FI_TRANSMIT) != 0;
  Direction& direction = transmits ? transmit_ : receive_;
  const Guard guard(lock_);
  if (command == FI_GETOPSFLAG) {
    *flags = direction.defaults;
    return 0;
  }
  if ((*flags & ~(sides | (transmits ? transmit_op_flags : receive_op_flags))) != 0) return -FI_EBADFLAGS;
  direction.defaults = *flags & ~sides;
  direction.flags = direction.defaults | direction.forced;
  return 0;
}

void Endpoint::end_batch() {
  const Guard guard(lock_);
  if (engine_) engine_->end_batch();
}

// By fi_endpoint(3), success says only that the request was made: an operation that has begun may yet
// succeed.
ssize_t Endpoint::cancel(void* context) {
  const Guard guard(lock_);
  if (!engine_) return -FI_EOPBADSTATE;
  const auto has_failed = [context](const Direction& direction) {
    return direction.queue && direction.queue->queue().cancel_failure(context);
  };
  if (engine_->cancel(*member_, context) || has_failed(receive_) || has_failed(transmit_))
    trace(TraceEvent::cancel, reinterpret_cast<uintptr_t>(context), 0);
  guard.wake_sleepers();
  return 0;
}

int Endpoint::get_option(int level, int name, void* value, size_t* length) {
  if (level != FI_OPT_ENDPOINT) return -FI_ENOPROTOOPT;
  if (name == FI_OPT_CM_DATA_SIZE) return give_option(max_connection_data_bytes, value, length);
  if (name == cuda_api_permitted || name == shared_memory_permitted) {
    if (length == nullptr || value == nullptr) return -FI_EINVAL;
    if (std::exchange(*length, sizeof(bool)) < sizeof(bool)) return -FI_ETOOSMALL;
    const Guard guard(lock_);
    *static_cast<bool*>(value) =
        name == cuda_api_permitted ? domain_->device_memory().permits_cuda() : permits_shared_memory_;
    return 0;
  }
  const auto limit = limit_named(name);
  if (!limit && name != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
  const Guard guard(lock_);
  return give_option(
      limit ? lowered_limits_.at(name - max_msg_size).value_or(*limit) : min_multi_receive_bytes_, value,
      length);
}

// The link to itself stays: it reads a region that only the adapter may reach through the adapter, so that
// NCCL's flush does what it is for.
int Endpoint::permit(int name, bool permitted) {
  if (name == cuda_api_permitted) return domain_->device_memory().permit_cuda(permitted);
  const Guard domain_guard(domain_->lock());
  const Guard guard(lock_);
  if (permitted == permits_shared_memory_) return 0;
  if (engine_) return -FI_EOPBADSTATE;
  // Only an endpoint with a port to itself can choose its links.
  LinkSet* links = destination_mask_ != 0 ? port_.links() : nullptr;
  if (permitted || links == nullptr || !turn_off_shared_memory(*links)) return -FI_EOPNOTSUPP;
  permits_shared_memory_ = false;
  return 0;
}

int Endpoint::set_option(int level, int name, const void* value, size_t length) {
  if (level == FI_OPT_ENDPOINT && (name == cuda_api_permitted || name == shared_memory_permitted)) {
    if (value == nullptr || length != sizeof(bool)) return -FI_EINVAL;
    return permit(name, *static_cast<const unsigned char*>(value) != 0);
  }
  const auto limit = limit_named(name);
  if (level != FI_OPT_ENDPOINT || (!limit && name != FI_OPT_MIN_MULTI_RECV)) return -FI_ENOPROTOOPT;
  size_t bytes = 0;
  if (value == nullptr || length != sizeof bytes) return -FI_EINVAL;
  std::memcpy(&bytes, value, sizeof bytes);
  if (limit && bytes > *limit) return -FI_EINVAL;
  const Guard guard(lock_);
  if (limit) {
    // A lower limit is the application's promise, so it is only read back.
    lowered_limits_.at(name - max_msg_size) = bytes;
    return 0;
  }
  min_multi_receive_bytes_ = bytes;
  if (inbox_ != nullptr) inbox_->min_multi_receive_bytes = bytes;
  return 0;
}

}  // namespace pinion
