#include "prov/objects/scalable_endpoint.h"

#include <algorithm>

#include "prov/objects/ops_tables.h"
#include "prov/objects/shared_port.h"

namespace pinion {
namespace {

constexpr uint64_t transmit_events = FI_SEND | FI_READ | FI_WRITE;
constexpr uint64_t receive_events = FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;

// The contexts are counted here, and not by Endpoint.
fi_info without_context_counts(fi_info info) noexcept {
  info.ep_attr = nullptr;
  return info;
}

// What a context gets if it asks for `wanted`: the endpoint's attributes, with its own flags and
// capabilities.
template <class Attributes>
Attributes granted(const Attributes& own, const Attributes* wanted, uint64_t op_flags) {
  Attributes result = own;
  if (wanted == nullptr) return result;
  bool is_offered = (wanted->op_flags & ~op_flags) == 0 && (wanted->msg_order & ~own.msg_order) == 0 &&
                    wanted->comp_order == 0 && wanted->size <= max_posted_receives &&
                    wanted->iov_limit <= max_iov_count;
  if constexpr (std::is_same_v<Attributes, fi_tx_attr>) {
    is_offered &= wanted->inject_size <= max_inject_bytes && wanted->rma_iov_limit <= 1;
  }
  require(is_offered, FI_EINVAL, "the context asks for more than its endpoint offers");
  if ((wanted->caps & (message_caps | memory_caps)) != 0) result.caps = wanted->caps;
  result.op_flags = wanted->op_flags;
  result.size = std::max(own.size, wanted->size);
  return result;
}

}  // namespace

// Peers can write once either context is enabled. What the receive context should hear of waits here for it.
class ScalableEndpoint::ContextPort final : public SharedPort {
 public:
  ContextPort(Domain& domain, LinkSet links, Av& addresses) : SharedPort(domain, &addresses) {
    open(std::move(links), nullptr);
    keep_reports();
    start(engine());
  }
  ~ContextPort() override { stop(); }

  // Both need the port's lock.
  void keep_reports() noexcept {
    engine().report_to({.receive_queue = &entries_, .remote_writes = &writes_, .remote_reads = &reads_});
  }
  void report_to(const Bindings& bindings) noexcept {
    while (entries_.ready() != 0) {
      const Completion& entry = entries_.pop();
      if (bindings.receive_queue != nullptr) bindings.receive_queue->push(entry);
    }
    hand_over(writes_, bindings.remote_writes);
    hand_over(reads_, bindings.remote_reads);
    engine().report_to(bindings);
  }

 private:
  static void hand_over(Counter& kept, Counter* to) noexcept {
    if (to != nullptr) to->add(kept.value());
    kept.set(0);
  }

  CompletionQueue entries_{0};
  Counter writes_, reads_;
};

// The receive context is its engine's own endpoint, and the transmit context a further one.
class ScalableEndpoint::Context final : public Endpoint {
 public:
  Context(ScalableEndpoint& parent, uint16_t index, uint64_t side, const fi_info& info, void* context)
      : Endpoint(parent.domain(), info, context, FI_EP_RDM), parent_(parent), index_(index), side_(side) {
    static fi_ops_cm cm_ops = cm_table({.getname = Shim<&Context::get_name>::call});
    fid.fclass = side == FI_RECV ? FI_CLASS_RX_CTX : FI_CLASS_TX_CTX;
    cm = &cm_ops;
    become_context_of(parent, side);
  }

  int bind(struct fid* other, uint64_t flags) override {
    if (Cq::from(other) == nullptr && Cntr::from(other) == nullptr) {
      require(Av::from(other) != nullptr || Eq::from(other) != nullptr, FI_EINVAL,
              "that object cannot be bound to a context");
      return Endpoint::bind(other, flags);
    }
    // Programs that also run on ordinary endpoints name both directions.
    const uint64_t own_flags = flags & ~(side_ == FI_RECV ? transmit_events : receive_events);
    require((own_flags & (transmit_events | receive_events)) != 0, FI_EBADFLAGS,
            "the flags name nothing that this context does");
    return Endpoint::bind(other, own_flags);
  }

  int control(int command, void* argument) override {
    if (command == FI_ENABLE) find_port();
    return Endpoint::control(command, argument);
  }

 private:
  void find_port() {
    const Guard guard(domain().lock());
    Av* addresses = parent_->addresses_.get();
    require(addresses != nullptr, FI_ENOAV, "the scalable endpoint needs an address vector");
    require(!addresses_ || addresses_.get() == addresses, FI_EINVAL,
            "a context uses the address vector of its scalable endpoint");
    // Peers learn whether to report their RMA as they connect, which may be before this context exists.
    require(!counts_remote_access() || parent_->counts_remote_access(), FI_EINVAL,
            "to count remote accesses, the scalable endpoint needs FI_RMA_EVENT");
    if (!addresses_) addresses_ = Use(*addresses);
    shared_port_ = parent_->port_of(index_);
  }

  ProgressSource& start_engine(Bindings bindings) override {
    if (side_ == FI_TRANSMIT) return Endpoint::start_engine(bindings);
    ContextPort& port = *parent_->pairs_[index_].port;
    port.report_to(bindings);
    refuse_transmit(FI_EOPNOTSUPP);
    return join_engine(port.engine().member());
  }

  void leave_engine() noexcept override {
    Endpoint::leave_engine();
    if (side_ == FI_RECV) parent_->pairs_[index_].port->keep_reports();
  }

  void release() override {
    Endpoint::release();
    const Guard guard(domain().lock());
    parent_->pairs_[index_].open_sides &= ~side_;
  }

  Use<ScalableEndpoint> parent_;
  const uint16_t index_;
  const uint64_t side_;
};

ScalableEndpoint::ScalableEndpoint(Domain& domain, const fi_info& info, void* context)
    : Endpoint(domain, without_context_counts(info), context, FI_EP_RDM),
      caps_(info.caps),
      address_format_(info.addr_format) {
  static fi_ops_ep endpoint_ops = [](fi_ops_ep table) {
    table.tx_ctx = Shim<&ScalableEndpoint::open_context<fi_tx_attr>>::call;
    table.rx_ctx = Shim<&ScalableEndpoint::open_context<fi_rx_attr>>::call;
    return table;
  }(*ops);
  fid.fclass = FI_CLASS_SEP;
  ops = &endpoint_ops;
  if (info.tx_attr != nullptr) transmit_attributes_ = *info.tx_attr;
  if (info.rx_attr != nullptr) receive_attributes_ = *info.rx_attr;
  if (const fi_ep_attr* attributes = info.ep_attr) {
    require(attributes->type == FI_EP_RDM || attributes->type == FI_EP_UNSPEC, FI_EINVAL,
            "scalable endpoints are FI_EP_RDM");
    transmit_count_ = std::max(transmit_count_, attributes->tx_ctx_cnt);
    receive_count_ = std::max(receive_count_, attributes->rx_ctx_cnt);
  }
  require(transmit_count_ <= max_contexts && receive_count_ <= max_contexts, FI_EINVAL,
          "the endpoint asks for more contexts than max_ep_tx_ctx and max_ep_rx_ctx allow");
  pairs_.resize(std::max(transmit_count_, receive_count_));
  take_name(source_of(info));
}

ScalableEndpoint::~ScalableEndpoint() = default;

void ScalableEndpoint::take_name(const Address& wanted) {
  const Guard domain_guard(domain().lock());
  require(std::ranges::none_of(pairs_, [](const Pair& pair) { return pair.open_sides != 0 || pair.port; }),
          FI_EOPBADSTATE, "an endpoint that has had contexts keeps its name");
  // The old ports are given up first only if they are in the way, so that a failure loses nothing otherwise.
  const size_t distance = std::abs(wanted.port - name_.port);
  for (Pair& pair : pairs_) {
    if (wanted.port != 0 && distance < pairs_.size()) pair.held.reset();
  }
  std::vector<HeldPort> ports = domain().nic().hold_ports(wanted, pairs_.size());
  const Guard guard(lock_);
  name_ = ports.front().name();
  for (size_t index = 0; index < ports.size(); ++index) pairs_[index].held.emplace(std::move(ports[index]));
}

int ScalableEndpoint::bind(struct fid* other, uint64_t flags) {
  require(Av::from(other) != nullptr || Eq::from(other) != nullptr, FI_EINVAL,
          "a scalable endpoint takes an address vector and an event queue; bind the rest to its contexts");
  return Endpoint::bind(other, flags);
}

int ScalableEndpoint::control(int command, void* /*argument*/) {
  if (command != FI_ENABLE) return -FI_ENOSYS;
  const Guard guard(domain().lock());
  require(static_cast<bool>(addresses_), FI_ENOAV, "the scalable endpoint needs an address vector");
  return 0;
}

template <class Attributes>
int ScalableEndpoint::open_context(int index, Attributes* wanted, fid_ep** opened, void* context) {
  constexpr bool receives = std::is_same_v<Attributes, fi_rx_attr>;
  constexpr uint64_t side = receives ? FI_RECV : FI_TRANSMIT;
  require(opened != nullptr, FI_EINVAL, "an object needs a place");
  require(index >= 0 && static_cast<size_t>(index) < (receives ? receive_count_ : transmit_count_), FI_EINVAL,
          "the endpoint has no context with that index");
  Attributes attributes{};
  fi_info info{.addr_format = address_format_};
  if constexpr (receives) {
    attributes = granted(receive_attributes_, wanted, receive_op_flags);
    info.rx_attr = &attributes;
  } else {
    attributes = granted(transmit_attributes_, wanted, transmit_op_flags);
    info.tx_attr = &attributes;
  }
  info.caps =
      wanted != nullptr && wanted->caps != 0 && wanted->caps == attributes.caps ? wanted->caps : caps_;

  const Guard guard(domain().lock());
  Pair& pair = pairs_[index];
  require((pair.open_sides & side) == 0, FI_EBUSY, "that context is open already");
  *opened = new Context(*this, static_cast<uint16_t>(index), side, info, context);
  pair.open_sides |= side;
  if (wanted != nullptr) *wanted = attributes;
  return 0;
}

const std::shared_ptr<ScalableEndpoint::ContextPort>& ScalableEndpoint::port_of(uint16_t index) {
  Pair& pair = pairs_[index];
  if (pair.port) return pair.port;
  if (!pair.held) {  // an earlier failure has lost it
    Address own = name_;
    own.port += index;
    pair.held.emplace(std::move(domain().nic().hold_ports(own, 1).front()));
  }
  HeldPort held = std::move(*pair.held);
  pair.held.reset();
  LinkSet links = std::move(held).open(index);
  if (counts_remote_access()) {
    for (const auto& link : links.links) link->request_rma_notices();
  }
  pair.port = std::make_shared<ContextPort>(domain(), std::move(links), *addresses_);
  return pair.port;
}

void ScalableEndpoint::release() {
  const Guard guard(domain().lock());
  pairs_.clear();
}

}  // namespace pinion
