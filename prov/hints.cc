#include "prov/hints.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "config/alias.h"
#include "core/region_key.h"
#include "engine/request/operations.h"
#include "engine/send/ordering.h"
#include "link/link.h"
#include "prov/mr_modes.h"
#include "prov/objects/device_memory.h"
#include "prov/objects/object.h"
#include "prov/offer.h"
#include "prov/traffic_class.h"

namespace pinion {
namespace {

constexpr uint64_t generic_tag_format = 0xaaaa'aaaa'aaaa'aaaa;
// Queues grow, so their size only tells an application how much to keep in flight.
constexpr size_t default_queue_size = 1024;
// Objects cost memory and descriptors, and have no limit of their own.
constexpr size_t max_objects = 65536;

// FI_THREAD_ENDPOINT, whose name newer headers warn about.
constexpr int last_threading_model = 5;
// FI_PROGRESS_CONTROL_UNIFIED of libfabric 2.x, the last of the progress models.
constexpr int progress_unified = 3;

// What libfabric has added to the end of fi_domain_attr since 1.17.
struct DomainTail {
  size_t max_ep_auth_key;   // ABI 1.7
  uint32_t max_group_id;    // ABI 1.8
  uint64_t max_cntr_value;  // ABI 1.9, with the next
  uint64_t max_err_cntr_value;
};
constexpr size_t domain_tail_offset = offsetof(fi_domain_attr, tclass) + sizeof(size_t);

// How much of that tail the loaded library allocates. Its symbol versions tell, whatever API the caller uses.
size_t domain_tail_bytes() noexcept {
  const auto has_abi = [](const char* version) {
    return dlvsym(RTLD_DEFAULT, "fi_dupinfo", version) != nullptr;
  };
  if (has_abi("FABRIC_1.9")) return sizeof(DomainTail);
  if (has_abi("FABRIC_1.8")) return offsetof(DomainTail, max_cntr_value);
  return has_abi("FABRIC_1.7") ? offsetof(DomainTail, max_group_id) : 0;
}

void within_bits(const char* field, uint64_t wanted, uint64_t offered, fi_type type) {
  const uint64_t missing = wanted & ~offered;
  if (missing == 0) return;
  std::array<char, 512> names{};
  fi_tostr_r(names.data(), names.size(), &missing, type);
  unmet(std::string(field) + " asks for " + (names[0] != '\0' ? names.data() : "unknown bits"));
}

size_t at_most(const char* field, size_t wanted, size_t limit) {
  if (wanted > limit) unmet(fmt::format("{} is {}, and the limit is {}", field, wanted, limit));
  return limit;
}

size_t queue_size(const char* field, size_t wanted) {
  at_most(field, wanted, max_posted_receives);
  return std::max(wanted, default_queue_size);
}

size_t context_limit(fi_ep_type type) noexcept { return type == FI_EP_RDM ? max_contexts : 1; }

size_t context_count(const char* field, size_t wanted, fi_ep_type type) {
  if (wanted != FI_SHARED_CONTEXT) at_most(field, wanted, context_limit(type));
  return std::max<size_t>(wanted, 1);
}

// Every model that this build knows is served, so the hint is the answer.
template <class Model>
Model model(const char* field, const Model& hint, int last_known, Model preset) {
  int number = 0;
  std::memcpy(&number, &hint, sizeof number);  // to load an unknown value as a Model is undefined
  if (number < 0 || number > last_known) unmet(std::string(field) + " has an unknown value");
  return number != 0 ? hint : preset;
}

// Each bit makes RMA cheaper, so it is kept. But a caller that does not offer FI_MR_ALLOCATED may want one
// region for the whole address space, which Chapel tries only if no bit is kept.
int mr_mode_for_rma(const Hints& hints, MrKeys keys) {
  const int offered = hints.any_mr_mode ? basic_mr_bits : hints.domain.mr_mode;
  const bool old = hints.version < FI_VERSION(1, 5);
  if (offered == mr_basic || offered == mr_scalable) return offered;
  if (keys == MrKeys::application) return old ? mr_scalable : offered & FI_MR_ALLOCATED;
  if (!old && (offered & basic_mr_bits) == basic_mr_bits) return basic_mr_bits;
  if (old || (offered & mr_basic) != 0) return mr_basic;
  return (offered & FI_MR_ALLOCATED) != 0 ? offered & basic_mr_bits : 0;
}

// Orders that cost something are in an answer only if they were asked for: MPICH asks for all that it is
// shown.
uint64_t choose_order(const Hints& hints) {
  within_bits("tx_attr->msg_order", hints.tx.msg_order, free_orders | costly_orders, FI_TYPE_MSG_ORDER);
  within_bits("rx_attr->msg_order", hints.rx.msg_order, free_orders | costly_orders, FI_TYPE_MSG_ORDER);
  return free_orders | hints.tx.msg_order | hints.rx.msg_order;
}

// With descriptors, host messages cost no call of the driver. MPICH offers them too, and then injects device
// pointers. It is the one caller that also offers both of these modes.
bool gives_descriptors(const Hints& hints) noexcept {
  constexpr uint64_t mpich_modes = FI_ASYNC_IOV | FI_RX_CQ_DATA;
  return (hints.domain.mr_mode & FI_MR_HMEM) != 0 && (hints.info.mode & mpich_modes) != mpich_modes;
}

uint64_t choose_caps(const Hints& hints, fi_ep_type type, const Settings& settings) {
  within_bits("caps", hints.info.caps, all_caps, FI_TYPE_CAPS);
  within_bits("tx_attr->caps", hints.tx.caps, all_caps, FI_TYPE_CAPS);
  within_bits("rx_attr->caps", hints.rx.caps, all_caps, FI_TYPE_CAPS);
  within_bits("domain_attr->caps", hints.domain.caps, domain_caps, FI_TYPE_CAPS);
  // A modifier on one context, such as FI_SEND, says nothing about the other context.
  const uint64_t of_contexts = hints.tx.caps | hints.rx.caps;
  uint64_t caps =
      hints.info.caps | hints.domain.caps | (of_contexts & ~(message_modifiers | memory_modifiers));
  if ((caps & FI_HMEM) != 0 && !DeviceMemory::is_available(settings))
    unmet("FI_HMEM needs FI_PINION_GPU=yes and NVIDIA's driver (see `pinion doctor`)");
  // MPICH asks for what it was shown when it gave no hints.
  if (hints.any_mr_mode && caps == 0 && DeviceMemory::is_available(settings)) caps = FI_HMEM;
  if ((caps & (message_caps | memory_caps | FI_DIRECTED_RECV)) == 0) {
    caps |= message_caps | FI_DIRECTED_RECV | memory_caps | (type == FI_EP_RDM ? FI_NAMED_RX_CTX : 0);
  }
  if ((caps & FI_NAMED_RX_CTX) != 0 && type != FI_EP_RDM) unmet("FI_NAMED_RX_CTX needs FI_EP_RDM");
  if ((caps & (FI_SOURCE_ERR | FI_SOURCE)) == FI_SOURCE_ERR) unmet("FI_SOURCE_ERR needs FI_SOURCE");
  caps = with_implied_modifiers(caps) | of_contexts;
  // FI_RMA_EVENT slows every remote access, so only those who ask get it.
  if ((caps & FI_RECV) != 0) caps |= FI_SOURCE | ((caps & FI_MSG) != 0 ? FI_MULTI_RECV : 0);
  return caps | FI_FENCE | FI_LOCAL_COMM;
}

fi_tx_attr transmit_attributes(const fi_tx_attr& hint, uint64_t caps, uint64_t order) {
  within_bits("tx_attr->op_flags", hint.op_flags, transmit_op_flags, FI_TYPE_OP_FLAGS);
  if (hint.comp_order != 0) unmet("tx_attr->comp_order asks for ordered completions");
  return {.caps = caps & transmit_caps,
          .op_flags = hint.op_flags,
          .msg_order = order,
          .inject_size = at_most("tx_attr->inject_size", hint.inject_size, max_inject_bytes),
          .size = queue_size("tx_attr->size", hint.size),
          .iov_limit = at_most("tx_attr->iov_limit", hint.iov_limit, max_iov_count),
          .rma_iov_limit = at_most("tx_attr->rma_iov_limit", hint.rma_iov_limit, 1)};
}

fi_rx_attr receive_attributes(const fi_rx_attr& hint, uint64_t caps, uint64_t order) {
  within_bits("rx_attr->op_flags", hint.op_flags, receive_op_flags, FI_TYPE_OP_FLAGS);
  if (hint.comp_order != 0) unmet("rx_attr->comp_order asks for ordered completions");
  return {.caps = caps & receive_caps,
          .op_flags = hint.op_flags,
          .msg_order = order,
          // Past the budget, unexpected messages wait at their senders, so any amount is served.
          .total_buffered_recv = hint.total_buffered_recv,
          .size = queue_size("rx_attr->size", hint.size),
          .iov_limit = at_most("rx_attr->iov_limit", hint.iov_limit, max_iov_count)};
}

fi_ep_attr endpoint_attributes(const fi_ep_attr& hint, fi_ep_type type, uint64_t order) {
  const size_t ordered_bytes = order != free_orders ? max_message_bytes : max_atomic_bytes;
  // The top bit marks a provider's own protocol. Newer headers have no name for it.
  constexpr uint32_t protocol = 1U << 31 | 'P' << 8 | 'N';
  // A program that asks for another provider by name also asks for that provider's protocol.
  if (hint.protocol != FI_PROTO_UNSPEC && hint.protocol != protocol && provider_alias().empty())
    unmet("ep_attr->protocol is not ours");
  at_most("ep_attr->protocol_version", hint.protocol_version, wire_version);
  return {
      .type = type,
      .protocol = hint.protocol != FI_PROTO_UNSPEC ? hint.protocol : protocol,
      .protocol_version = wire_version,
      .max_msg_size = at_most("ep_attr->max_msg_size", hint.max_msg_size, max_message_bytes),
      .max_order_raw_size = at_most("ep_attr->max_order_raw_size", hint.max_order_raw_size, ordered_bytes),
      .max_order_war_size = at_most("ep_attr->max_order_war_size", hint.max_order_war_size, ordered_bytes),
      .max_order_waw_size = at_most("ep_attr->max_order_waw_size", hint.max_order_waw_size, ordered_bytes),
      .mem_tag_format = hint.mem_tag_format != 0 ? hint.mem_tag_format : generic_tag_format,
      .tx_ctx_cnt = context_count("ep_attr->tx_ctx_cnt", hint.tx_ctx_cnt, type),
      .rx_ctx_cnt = context_count("ep_attr->rx_ctx_cnt", hint.rx_ctx_cnt, type),
      .auth_key_size = at_most("ep_attr->auth_key_size", hint.auth_key_size, 0)};
}

fi_domain_attr domain_attributes(const fi_domain_attr& hint, fi_ep_type type, const Settings& settings) {
  const bool thread = settings.progress == ProgressChoice::thread;
  fi_domain_attr offer{};
  offer.threading = model("domain_attr->threading", hint.threading, last_threading_model, FI_THREAD_SAFE);
  offer.data_progress = model("domain_attr->data_progress", hint.data_progress, progress_unified,
                              thread ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL);
  // Without connections, control operations finish before they return.
  offer.control_progress = model("domain_attr->control_progress", hint.control_progress, progress_unified,
                                 type == FI_EP_RDM ? FI_PROGRESS_AUTO : offer.data_progress);
  offer.resource_mgmt = model("domain_attr->resource_mgmt", hint.resource_mgmt, FI_RM_ENABLED, FI_RM_ENABLED);
  offer.av_type = model("domain_attr->av_type", hint.av_type, FI_AV_TABLE, FI_AV_UNSPEC);
  offer.mr_key_size = at_most("domain_attr->mr_key_size", hint.mr_key_size, sizeof(uint64_t));
  offer.cq_data_size = at_most("domain_attr->cq_data_size", hint.cq_data_size, sizeof(uint64_t));
  offer.cq_cnt = at_most("domain_attr->cq_cnt", hint.cq_cnt, max_objects);
  offer.ep_cnt = at_most("domain_attr->ep_cnt", hint.ep_cnt, max_objects);
  offer.tx_ctx_cnt = at_most("domain_attr->tx_ctx_cnt", hint.tx_ctx_cnt, max_objects);
  offer.rx_ctx_cnt = at_most("domain_attr->rx_ctx_cnt", hint.rx_ctx_cnt, max_objects);
  offer.max_ep_tx_ctx = at_most("domain_attr->max_ep_tx_ctx", hint.max_ep_tx_ctx, context_limit(type));
  offer.max_ep_rx_ctx = at_most("domain_attr->max_ep_rx_ctx", hint.max_ep_rx_ctx, context_limit(type));
  offer.max_ep_stx_ctx = at_most("domain_attr->max_ep_stx_ctx", hint.max_ep_stx_ctx, max_objects);
  offer.max_ep_srx_ctx = at_most("domain_attr->max_ep_srx_ctx", hint.max_ep_srx_ctx, max_objects);
  offer.cntr_cnt = at_most("domain_attr->cntr_cnt", hint.cntr_cnt, max_objects);
  offer.mr_iov_limit = at_most("domain_attr->mr_iov_limit", hint.mr_iov_limit, 1);
  offer.auth_key_size = at_most("domain_attr->auth_key_size", hint.auth_key_size, 0);
  offer.max_err_data = at_most("domain_attr->max_err_data", hint.max_err_data, max_error_data_bytes);
  offer.mr_cnt = at_most("domain_attr->mr_cnt", hint.mr_cnt, size_t{1} << RegionKey::slot_bits);
  offer.tclass = tclass_in_effect(hint.tclass, settings);
  return offer;
}

}  // namespace

void unmet(const std::string& reason) { throw Refusal(FI_ENODATA, "hints not met: " + reason); }

InfoPtr copy_info(const fi_info* info) {
  InfoPtr copy(fi_dupinfo(info));
  if (!copy) throw std::bad_alloc();
  // The fi_dupinfo of the ABI that this build links to leaves the tail zero.
  constexpr DomainTail tail{.max_cntr_value = UINT64_MAX, .max_err_cntr_value = UINT64_MAX};
  if (auto* bytes = reinterpret_cast<char*>(copy->domain_attr))
    std::memcpy(bytes + domain_tail_offset, &tail, domain_tail_bytes());
  return copy;
}

Hints::Hints(uint32_t api_version, const fi_info* given) : version(api_version) {
  if (given == nullptr) return;
  info = *given;
  if (given->tx_attr != nullptr) tx = *given->tx_attr;
  if (given->rx_attr != nullptr) rx = *given->rx_attr;
  if (given->ep_attr != nullptr) ep = *given->ep_attr;
  if (given->fabric_attr != nullptr) fabric = *given->fabric_attr;
  if (given->domain_attr == nullptr) return;
  domain = *given->domain_attr;
  any_mr_mode = false;
  DomainTail tail{};
  std::memcpy(&tail, reinterpret_cast<const char*>(given->domain_attr) + domain_tail_offset,
              domain_tail_bytes());
  at_most("domain_attr->max_ep_auth_key", tail.max_ep_auth_key, 0);
  at_most("domain_attr->max_group_id", tail.max_group_id, 0);
}

bool Hints::want_scalable_endpoints() const noexcept {
  const auto is_several = [](size_t count) { return count > 1 && count != FI_SHARED_CONTEXT; };
  return ((info.caps | tx.caps | rx.caps) & FI_NAMED_RX_CTX) != 0 || is_several(ep.tx_ctx_cnt) ||
         is_several(ep.rx_ctx_cnt) || is_several(domain.max_ep_tx_ctx) || is_several(domain.max_ep_rx_ctx);
}

InfoPtr match_attributes(const Hints& hints, fi_ep_type type, const Settings& settings) {
  InfoPtr info = copy_info(nullptr);
  const uint64_t order = choose_order(hints);
  const int mr_mode = mr_mode_for_rma(hints, settings.mr_keys);
  info->caps = choose_caps(hints, type, settings);
  info->handle = hints.info.handle;
  *info->tx_attr = transmit_attributes(hints.tx, info->caps, order);
  info->tx_attr->tclass = tclass_in_effect(hints.tx.tclass, settings);
  *info->rx_attr = receive_attributes(hints.rx, info->caps, order);
  *info->ep_attr = endpoint_attributes(hints.ep, type, order);
  *info->domain_attr = domain_attributes(hints.domain, type, settings);
  if (hints.version < FI_VERSION(1, 5) || (info->caps & memory_caps) != 0 || hints.domain.mr_mode == mr_basic)
    info->domain_attr->mr_mode = mr_mode;
  if ((info->caps & FI_HMEM) != 0 && gives_descriptors(hints)) info->domain_attr->mr_mode |= FI_MR_HMEM;
  return info;
}

}  // namespace pinion
