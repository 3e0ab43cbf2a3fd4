#include "prov/objects/shared_context.h"

#include <algorithm>

#include "prov/objects/ops_tables.h"

namespace pinion {
namespace {

// The part of an fi_info that an endpoint would have if it only received.
fi_info receiving_info(const Domain& domain, const fi_rx_attr* attributes) {
  const uint64_t caps = attributes != nullptr && attributes->caps != 0 ? attributes->caps : domain.caps();
  require((caps & ~all_caps) == 0, FI_EINVAL, "the context asks for capabilities that are not offered");
  require(attributes == nullptr || attributes->iov_limit <= max_iov_count, FI_EINVAL,
          "the context asks for more buffers than are offered");
  return {.caps = message_caps | FI_RECV | (domain.is_for_connections() ? 0 : caps & FI_DIRECTED_RECV),
          .rx_attr = const_cast<fi_rx_attr*>(attributes)};
}

}  // namespace

SharedTransmitContext::SharedTransmitContext(Domain& domain, const fi_tx_attr* attributes, void* context)
    : FidObject(context), domain_(&domain) {
  static fi_ops_ep context_ops = endpoint_table({});
  ops = &context_ops;
  if (attributes == nullptr) return;
  require((attributes->caps & ~all_caps) == 0 && attributes->inject_size <= max_inject_bytes &&
              attributes->iov_limit <= max_iov_count && attributes->rma_iov_limit <= 1,
          FI_EINVAL, "the context asks for more than is offered");
}

void SharedTransmitContext::release() {
  Domain* domain = OpenObjects<Domain>::first([this](const Domain& open) { return belongs_to(open); });
  if (domain == nullptr) return;
  const Guard guard(domain->lock());
  domain->shared_ports().drop(this);
}

SharedReceiveContext* SharedReceiveContext::from(struct fid* handle) noexcept {
  return dynamic_cast<SharedReceiveContext*>(Endpoint::from(handle));
}

SharedReceiveContext::SharedReceiveContext(Domain& domain, const fi_rx_attr* attributes, void* context)
    : Endpoint(domain, receiving_info(domain, attributes), context, FI_EP_RDM) {
  static fi_ops_cm no_cm_ops = cm_table({});
  fid.fclass = FI_CLASS_SRX_CTX;
  cm = &no_cm_ops;
  receive_for_others();
  enable();
}

ProgressSource& SharedReceiveContext::start_engine(Bindings bindings) {
  refuse_transmit(FI_EOPNOTSUPP);
  return create_engine({.name = {.family = AF_INET}}, no_addresses_, bindings);
}

int SharedReceiveContext::bind(struct fid* /*other*/, uint64_t /*flags*/) {
  throw Refusal(FI_EINVAL, "a shared receive context reports to the queues and counters of its endpoints");
}

void SharedReceiveContext::check_addresses(const Av* addresses) const {
  require(addresses == nullptr || addresses_in_use_ == nullptr || addresses == addresses_in_use_, FI_EINVAL,
          "the endpoints of a shared receive context must have one address vector");
}

void SharedReceiveContext::add(const Endpoint& endpoint, Av* addresses, const Bindings& bindings) {
  size_t& served = engines_[endpoint.engine()];
  sharers_.push_back({&endpoint,
                      endpoint.engine(),
                      addresses != nullptr,
                      {.receive_queue = bindings.receive_queue, .receives = bindings.receives}});
  ++served;
  choose_reporter();
  if (addresses == nullptr || addresses_in_use_ != nullptr) return;
  addresses->attach(running());
  addresses_in_use_ = addresses;
  engine()->use_addresses(addresses->table());
}

void SharedReceiveContext::remove(const Endpoint& endpoint) noexcept {
  if (const auto sharer = std::ranges::find(sharers_, &endpoint, &Sharer::endpoint);
      sharer != sharers_.end()) {
    --engines_.find(sharer->engine)->second;
    sharers_.erase(sharer);
  }
  std::erase_if(engines_, [](const auto& entry) { return entry.second == 0; });
  choose_reporter();
  if (addresses_in_use_ == nullptr || std::ranges::any_of(sharers_, &Sharer::has_addresses)) return;
  std::exchange(addresses_in_use_, nullptr)->detach(running());
  engine()->use_addresses(no_addresses_);
}

// A receive that is cancelled, or a peek that misses, has no endpoint of its own to report to.
void SharedReceiveContext::choose_reporter() noexcept {
  engine()->report_to(sharers_.empty() ? Bindings{} : sharers_.front().bindings);
}

ssize_t SharedReceiveContext::receive_otherwise(const ReceiveOperation& operation) {
  Engine& own = *engine();
  // A loop of peeks always finds an entry to read, so its reads of the queue may never poll.
  if ((operation.flags & FI_PEEK) != 0) {
    for (const auto& [sharer, count] : engines_) sharer->progress();
  }
  const bool may_take = own.inbox().has_messages();
  const ssize_t result = own.receive(own.inbox(), operation);
  if (may_take) {
    for (const auto& [sharer, count] : engines_) sharer->settle();
  }
  return result;
}

}  // namespace pinion
