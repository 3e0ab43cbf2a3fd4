#include "prov/getinfo.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "core/region_key.h"
#include "engine/operations.h"
#include "prov/addressing.h"
#include "prov/objects/domain.h"
#include "prov/objects/fabric.h"
#include "prov/objects/object.h"
#include "prov/offer.h"

namespace pinion {
namespace {

// libfabric's private flag for a utility provider, such as ofi_rxm, that looks for one to layer over.
constexpr uint64_t asked_by_utility_provider = uint64_t{1} << 59;

constexpr uint64_t message_order =
    FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
constexpr uint64_t generic_tag_format = 0xaaaa'aaaa'aaaa'aaaa;
constexpr int rma_mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
// The whole modes of API 1.4, whose names newer headers warn about.
constexpr int mr_basic = 1;
constexpr int mr_scalable = 2;
// Queues grow, so their size only tells an application how much to keep in flight.
constexpr size_t default_queue_size = 1024;
// Objects cost memory and descriptors, and have no limit of their own.
constexpr size_t max_objects = 65536;

[[noreturn]] void unmet(const std::string& reason) { throw Refusal(FI_ENODATA, "hints not met: " + reason); }

void within_bits(const char* field, uint64_t wanted, uint64_t offered, fi_type type) {
  const uint64_t missing = wanted & ~offered;
  if (missing == 0) return;
  std::array<char, 512> names{};
  fi_tostr_r(names.data(), names.size(), &missing, type);
  unmet(std::string(field) + " asks for " + (names[0] != '\0' ? names.data() : "unknown bits"));
}

size_t at_most(const char* field, size_t wanted, size_t limit) {
  if (wanted > limit) {
    unmet(std::string(field) + " is " + std::to_string(wanted) + ", and the limit is " +
          std::to_string(limit));
  }
  return limit;
}

size_t queue_size(const char* field, size_t wanted) {
  at_most(field, wanted, max_posted_receives);
  return std::max(wanted, default_queue_size);
}

// Hints with every part present.
struct Hints {
  explicit Hints(const fi_info* given) {
    if (given == nullptr) return;
    info = *given;
    if (given->tx_attr != nullptr) tx = *given->tx_attr;
    if (given->rx_attr != nullptr) rx = *given->rx_attr;
    if (given->ep_attr != nullptr) ep = *given->ep_attr;
    if (given->domain_attr != nullptr) domain = *given->domain_attr;
    if (given->fabric_attr != nullptr) fabric = *given->fabric_attr;
    any_mr_mode = given->domain_attr == nullptr;
  }

  bool any_mr_mode = true;
  fi_info info{};
  fi_tx_attr tx{};
  fi_rx_attr rx{};
  fi_ep_attr ep{};
  fi_domain_attr domain{};
  fi_fabric_attr fabric{};
};

// The mode under which RMA works for this caller, if there is one.
std::optional<int> mr_mode_for_rma(uint32_t version, const Hints& hints, MrKeys keys) {
  const int offered = hints.any_mr_mode ? rma_mr_mode : hints.domain.mr_mode;
  const bool old = version < FI_VERSION(1, 5);
  if (keys == MrKeys::application) {
    if (offered == mr_basic) return std::nullopt;
    return old || offered == mr_scalable ? mr_scalable : offered & FI_MR_ALLOCATED;
  }
  if (!old && (offered & rma_mr_mode) == rma_mr_mode) return rma_mr_mode;
  if (old ? offered != mr_scalable : (offered & mr_basic) != 0) return mr_basic;
  return std::nullopt;
}

uint64_t choose_caps(const Hints& hints, bool rma_possible) {
  within_bits("caps", hints.info.caps, all_caps, FI_TYPE_CAPS);
  within_bits("tx_attr->caps", hints.tx.caps, all_caps, FI_TYPE_CAPS);
  within_bits("rx_attr->caps", hints.rx.caps, all_caps, FI_TYPE_CAPS);
  within_bits("domain_attr->caps", hints.domain.caps, domain_caps, FI_TYPE_CAPS);
  uint64_t caps = hints.info.caps | hints.tx.caps | hints.rx.caps | hints.domain.caps;
  if ((caps & (message_caps | memory_caps | FI_DIRECTED_RECV)) == 0) {
    caps |= message_caps | FI_DIRECTED_RECV | (rma_possible ? memory_caps : 0);
  }
  if ((caps & memory_caps) != 0 && !rma_possible) {
    unmet(
        "RMA and atomics need FI_MR_VIRT_ADDR, FI_MR_ALLOCATED and FI_MR_PROV_KEY in domain_attr->mr_mode, "
        "or FI_PINION_MR_KEYS=application and no FI_MR_BASIC");
  }
  if ((caps & message_caps) != 0 && (caps & message_modifiers) == 0) caps |= message_modifiers;
  if ((caps & memory_caps) != 0 && (caps & memory_modifiers) == 0) caps |= memory_modifiers;
  // FI_RMA_EVENT slows every remote access, so only those who ask get it.
  if ((caps & FI_RECV) != 0) caps |= FI_SOURCE | ((caps & FI_MSG) != 0 ? FI_MULTI_RECV : 0);
  return caps | FI_FENCE | FI_LOCAL_COMM;
}

fi_tx_attr transmit_attributes(const fi_tx_attr& hint, uint64_t caps) {
  within_bits("tx_attr->op_flags", hint.op_flags, transmit_op_flags, FI_TYPE_OP_FLAGS);
  within_bits("tx_attr->msg_order", hint.msg_order, message_order, FI_TYPE_MSG_ORDER);
  if (hint.comp_order != 0) unmet("tx_attr->comp_order asks for ordered completions");
  return {.caps = caps & transmit_caps,
          .op_flags = hint.op_flags,
          .msg_order = message_order,
          .inject_size = at_most("tx_attr->inject_size", hint.inject_size, max_inject_bytes),
          .size = queue_size("tx_attr->size", hint.size),
          .iov_limit = at_most("tx_attr->iov_limit", hint.iov_limit, max_iov_count),
          .rma_iov_limit = at_most("tx_attr->rma_iov_limit", hint.rma_iov_limit, 1),
          .tclass = hint.tclass};
}

fi_rx_attr receive_attributes(const fi_rx_attr& hint, uint64_t caps) {
  within_bits("rx_attr->op_flags", hint.op_flags, receive_op_flags, FI_TYPE_OP_FLAGS);
  within_bits("rx_attr->msg_order", hint.msg_order, message_order, FI_TYPE_MSG_ORDER);
  if (hint.comp_order != 0) unmet("rx_attr->comp_order asks for ordered completions");
  return {.caps = caps & receive_caps,
          .op_flags = hint.op_flags,
          .msg_order = message_order,
          .size = queue_size("rx_attr->size", hint.size),
          .iov_limit = at_most("rx_attr->iov_limit", hint.iov_limit, max_iov_count)};
}

fi_ep_attr endpoint_attributes(const fi_ep_attr& hint, fi_ep_type type) {
  constexpr uint32_t protocol = FI_PROV_SPECIFIC | 'P' << 8 | 'N';
  if (hint.protocol != FI_PROTO_UNSPEC && hint.protocol != protocol) unmet("ep_attr->protocol is not ours");
  at_most("ep_attr->protocol_version", hint.protocol_version, wire_version);
  return {
      .type = type,
      .protocol = protocol,
      .protocol_version = wire_version,
      .max_msg_size = at_most("ep_attr->max_msg_size", hint.max_msg_size, max_message_bytes),
      .max_order_raw_size = at_most("ep_attr->max_order_raw_size", hint.max_order_raw_size, max_atomic_bytes),
      .max_order_war_size = at_most("ep_attr->max_order_war_size", hint.max_order_war_size, max_atomic_bytes),
      .max_order_waw_size = at_most("ep_attr->max_order_waw_size", hint.max_order_waw_size, max_atomic_bytes),
      .mem_tag_format = hint.mem_tag_format != 0 ? hint.mem_tag_format : generic_tag_format,
      .tx_ctx_cnt = at_most("ep_attr->tx_ctx_cnt", hint.tx_ctx_cnt, 1),
      .rx_ctx_cnt = at_most("ep_attr->rx_ctx_cnt", hint.rx_ctx_cnt, 1),
      .auth_key_size = at_most("ep_attr->auth_key_size", hint.auth_key_size, 0)};
}

fi_domain_attr domain_attributes(const fi_domain_attr& hint, fi_ep_type type, const Settings& settings) {
  const bool thread = settings.progress == ProgressChoice::thread;
  const fi_progress data = thread ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL;
  // Without connections, control operations finish before they return.
  const fi_progress control = type == FI_EP_RDM ? FI_PROGRESS_AUTO : data;
  at_most("domain_attr->max_err_data", hint.max_err_data, max_error_data_bytes);
  fi_domain_attr offer{};
  offer.threading = hint.threading != FI_THREAD_UNSPEC ? hint.threading : FI_THREAD_SAFE;
  offer.control_progress = hint.control_progress != FI_PROGRESS_UNSPEC ? hint.control_progress : control;
  offer.data_progress = hint.data_progress != FI_PROGRESS_UNSPEC ? hint.data_progress : data;
  offer.resource_mgmt = hint.resource_mgmt != FI_RM_UNSPEC ? hint.resource_mgmt : FI_RM_ENABLED;
  offer.av_type = hint.av_type;
  offer.mr_key_size = sizeof(uint64_t);
  if (hint.mr_key_size != 0 && hint.mr_key_size != offer.mr_key_size) unmet("keys have 8 bytes");
  offer.cq_data_size = at_most("domain_attr->cq_data_size", hint.cq_data_size, sizeof(uint64_t));
  offer.cq_cnt = at_most("domain_attr->cq_cnt", hint.cq_cnt, max_objects);
  offer.ep_cnt = at_most("domain_attr->ep_cnt", hint.ep_cnt, max_objects);
  offer.tx_ctx_cnt = at_most("domain_attr->tx_ctx_cnt", hint.tx_ctx_cnt, max_objects);
  offer.rx_ctx_cnt = at_most("domain_attr->rx_ctx_cnt", hint.rx_ctx_cnt, max_objects);
  offer.max_ep_tx_ctx = at_most("domain_attr->max_ep_tx_ctx", hint.max_ep_tx_ctx, 1);
  offer.max_ep_rx_ctx = at_most("domain_attr->max_ep_rx_ctx", hint.max_ep_rx_ctx, 1);
  offer.max_ep_stx_ctx = at_most("domain_attr->max_ep_stx_ctx", hint.max_ep_stx_ctx, 0);
  offer.max_ep_srx_ctx = at_most("domain_attr->max_ep_srx_ctx", hint.max_ep_srx_ctx, 0);
  offer.cntr_cnt = at_most("domain_attr->cntr_cnt", hint.cntr_cnt, max_objects);
  offer.mr_iov_limit = at_most("domain_attr->mr_iov_limit", hint.mr_iov_limit, 1);
  offer.auth_key_size = at_most("domain_attr->auth_key_size", hint.auth_key_size, 0);
  offer.max_err_data = max_error_data_bytes;
  offer.mr_cnt = at_most("domain_attr->mr_cnt", hint.mr_cnt, size_t{1} << RegionKey::slot_bits);
  offer.tclass = hint.tclass;
  return offer;
}

struct Route {
  Address source;
  std::optional<Address> destination;
};

std::optional<Address> hinted_address(const char* field, const void* data, size_t length, uint16_t& family) {
  if (data == nullptr) return std::nullopt;
  const auto address = Address::from_sockaddr(data, length);
  if (!address || (family != AF_UNSPEC && address->family != family)) {
    unmet(std::string(field) + " is not a socket address of the format in use");
  }
  family = address->family;
  return address;
}

Route choose_route(const char* node, const char* service, uint64_t flags, const fi_info& hints) {
  const uint32_t format = hints.addr_format;
  uint16_t family = family_of(format);
  if (format != FI_FORMAT_UNSPEC && format != FI_SOCKADDR && family == AF_UNSPEC) {
    unmet("addr_format must be FI_SOCKADDR, FI_SOCKADDR_IN or FI_SOCKADDR_IN6");
  }
  const bool named = node != nullptr || service != nullptr;
  const bool names_source = named && ((flags & FI_SOURCE) != 0 || node == nullptr);
  std::optional<Address> source;
  std::optional<Address> destination;
  if (!names_source) source = hinted_address("src_addr", hints.src_addr, hints.src_addrlen, family);
  if (names_source || !named)
    destination = hinted_address("dest_addr", hints.dest_addr, hints.dest_addrlen, family);
  if (named) {
    const Address address = resolve(node, service, family, (flags & FI_NUMERICHOST) != 0);
    (names_source ? source : destination) = address;
    family = address.family;
  }
  return {source.value_or(Address{.family = family}), destination};
}

char* copy_text(const std::string& text) {
  char* copy = strdup(text.c_str());
  if (copy == nullptr) throw std::bad_alloc();
  return copy;
}

// Everything but the site and the addresses.
InfoPtr describe(uint32_t version, const Hints& hints, fi_ep_type type, const Settings& settings) {
  InfoPtr info = copy_info(nullptr);
  const auto mr_mode = mr_mode_for_rma(version, hints, settings.mr_keys);
  info->caps = choose_caps(hints, mr_mode.has_value());
  info->handle = hints.info.handle;
  *info->tx_attr = transmit_attributes(hints.tx, info->caps);
  *info->rx_attr = receive_attributes(hints.rx, info->caps);
  *info->ep_attr = endpoint_attributes(hints.ep, type);
  *info->domain_attr = domain_attributes(hints.domain, type, settings);
  if (version < FI_VERSION(1, 5)) {
    info->domain_attr->mr_mode = mr_mode.value_or(mr_scalable);
  } else if ((info->caps & memory_caps) != 0 || hints.domain.mr_mode == mr_basic) {
    info->domain_attr->mr_mode = mr_mode.value_or(0);
  }
  info->fabric_attr->name = copy_text(provider_name);
  if (Fabric::from(hints.fabric.fabric) != nullptr) info->fabric_attr->fabric = hints.fabric.fabric;
  return info;
}

struct Placement {
  Site site;
  Route route;
};

// The local site is listed only where no adapter will do: a launcher that deals entries out to its ranks
// must not hand one of them a domain that cannot leave the node.
std::vector<Placement> choose_sites(const Hints& hints, const Route& route, const Settings& settings) {
  std::string name = hints.domain.name != nullptr ? hints.domain.name : "";
  if (const Domain* open = Domain::from(hints.domain.domain)) name = open->site.site().name();
  std::vector<Placement> placements;
  for (Site& site : list_sites(settings)) {
    if ((!name.empty() && name != site.name()) || (!site.adapter && !placements.empty())) continue;
    const auto source = site.place(route.source, settings);
    if (!source) continue;
    Route placed{*source, route.destination};
    if (route.destination && route.destination->is_loopback()) {
      placed.destination = site.place(*route.destination, settings).value_or(*route.destination);
    }
    placements.push_back({std::move(site), placed});
  }
  if (placements.empty()) {
    unmet(
        "no domain" + (name.empty() ? "" : " named " + name) + " has " +
        (route.source.is_wildcard() ? "an address of that format" : "the address " + route.source.ip_text()));
  }
  return placements;
}

void put_at(const Placement& placement, fi_info& info) {
  const Route& route = placement.route;
  info.domain_attr->name = copy_text(placement.site.name());
  if (placement.site.adapter) info.caps |= FI_REMOTE_COMM;
  info.domain_attr->caps = info.caps & domain_caps;
  info.addr_format = route.source.family == AF_INET6 ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
  store_address(route.source, info.src_addr, info.src_addrlen);
  if (route.destination) store_address(*route.destination, info.dest_addr, info.dest_addrlen);
}

}  // namespace

InfoPtr copy_info(const fi_info* info) {
  InfoPtr copy(fi_dupinfo(info));
  if (!copy) throw std::bad_alloc();
  return copy;
}

InfoPtr get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
                 const fi_info* hints) {
  if ((flags & asked_by_utility_provider) != 0) return nullptr;
  const Hints wanted(hints);
  if (wanted.ep.type != FI_EP_UNSPEC && wanted.ep.type != FI_EP_RDM && wanted.ep.type != FI_EP_MSG) {
    unmet("ep_attr->type must be FI_EP_RDM or FI_EP_MSG");
  }
  if (wanted.fabric.name != nullptr && std::strcmp(wanted.fabric.name, provider_name) != 0) {
    unmet(std::string("there is no fabric named ") + wanted.fabric.name);
  }
  const Settings settings = read_settings();
  std::vector<InfoPtr> offers;
  for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
    if (wanted.ep.type == FI_EP_UNSPEC || wanted.ep.type == type) {
      offers.push_back(describe(version, wanted, type, settings));
    }
  }
  const auto placements = choose_sites(wanted, choose_route(node, service, flags, wanted.info), settings);
  InfoPtr first;
  fi_info* last = nullptr;
  for (const InfoPtr& offer : offers) {
    for (const Placement& placement : placements) {
      InfoPtr info = copy_info(offer.get());
      put_at(placement, *info);
      if (Domain::from(wanted.domain.domain) != nullptr) info->domain_attr->domain = wanted.domain.domain;
      if (last == nullptr) {
        first = std::move(info);
        last = first.get();
      } else {
        last = last->next = info.release();
      }
    }
  }
  return first;
}

}  // namespace pinion
