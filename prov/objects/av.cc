#include "prov/objects/av.h"

#include <algorithm>
#include <climits>
#include <cstdio>
#include <span>
#include <string>

#include "engine/engine.h"

namespace pinion {
namespace {

// "node08" and 2 give "node10". Empty if the name does not end in a number.
std::string later_name(const std::string& name, size_t steps) {
  const size_t stem = name.find_last_not_of("0123456789") + 1;
  const size_t digits = name.size() - stem;
  if (digits == 0 || digits > 18) return "";
  const std::string number = std::to_string(std::stoull(name.substr(stem)) + steps);
  return name.substr(0, stem) + std::string(digits - std::min(digits, number.size()), '0') + number;
}

// The node that comes `steps` after `node`, by IP address or by the number that ends its name.
std::optional<Address> later_node(const char* node, size_t steps, const char* service, uint16_t family) {
  if (steps == 0) return resolve(node, service, family, false);
  if (auto address = resolve(node, service, family, true)) {
    for (size_t i = address->family == AF_INET ? 4 : 16; i-- != 0; steps >>= CHAR_BIT) {
      steps += address->ip[i];
      address->ip[i] = static_cast<uint8_t>(steps);
    }
    return address;
  }
  const std::string name = later_name(node, steps);
  return name.empty() ? std::nullopt : resolve(name.c_str(), service, family, false);
}

}  // namespace

Av::Av(Domain& parent, fi_av_attr& attributes, void* context)
    : FidObject(context),
      domain_(parent),
      table_(attributes.rx_ctx_bits),
      reports_events_((attributes.flags & FI_EVENT) != 0) {
  static fi_ops_av av_ops{.size = sizeof(fi_ops_av),
                          .insert = Shim<&Av::insert>::call,
                          .insertsvc = Shim<&Av::insert_service>::call,
                          .insertsym = Shim<&Av::insert_symmetric>::call,
                          .remove = Shim<&Av::remove>::call,
                          .lookup = Shim<&Av::lookup>::call,
                          .straddr = Shim<&Av::describe>::call,
                          .av_set = unsupported};
  require(attributes.name == nullptr, FI_ENOSYS, "named address vectors are not offered");
  require(attributes.rx_ctx_bits >= 0 && attributes.rx_ctx_bits <= 32, FI_EINVAL,
          "rx_ctx_bits must be from 0 to 32");
  require((attributes.flags & ~(FI_EVENT | FI_SYMMETRIC)) == 0, FI_EBADFLAGS, "unknown address vector flags");
  require(attributes.type <= FI_AV_TABLE, FI_EINVAL, "unknown address vector type");
  if (attributes.type == FI_AV_UNSPEC) attributes.type = FI_AV_TABLE;
  ops = &av_ops;
}

int Av::bind(struct fid* other, uint64_t flags) {
  Eq* queue = Eq::from(other);
  require(queue != nullptr && !events_, FI_EINVAL,
          "an address vector takes one event queue, and nothing else");
  require(flags == 0, FI_EBADFLAGS, "binding an event queue takes no flags");
  events_ = Use(*queue);
  return 0;
}

fi_addr_t Av::insert_one(const std::optional<Address>& address) {
  if (!address || address->port == 0 || address->is_wildcard()) return FI_ADDR_NOTAVAIL;
  const uint16_t family = domain_->address_format().family();
  if (family != AF_UNSPEC && address->family != family) return FI_ADDR_NOTAVAIL;
  const Guard guard(domain_->lock());
  const fi_addr_t index = table_.insert(*address);
  visit_engines(endpoints_, [index](Engine& engine) { engine.address_inserted(index); });
  return index;
}

template <class Next>
int Av::insert_each(size_t count, fi_addr_t* indices, uint64_t flags, void* context, Next next) {
  require((flags & ~(FI_MORE | FI_SYNC_ERR)) == 0, FI_EBADFLAGS, "unknown flags for inserting addresses");
  require(count <= INT_MAX, FI_EINVAL, "too many addresses for one call");
  require(!reports_events_ || events_, FI_ENOEQ, "an address vector with FI_EVENT needs an event queue");
  int* errors = (flags & FI_SYNC_ERR) != 0 && !reports_events_ ? static_cast<int*>(context) : nullptr;
  size_t inserted = 0;
  for (size_t i = 0; i < count; ++i) {
    const fi_addr_t index = insert_one(next(i));
    if (indices != nullptr) indices[i] = index;
    if (errors != nullptr) errors[i] = index == FI_ADDR_NOTAVAIL ? FI_EINVAL : 0;
    if (index != FI_ADDR_NOTAVAIL) {
      ++inserted;
      continue;
    }
    constexpr const char* reason = "not the IP address and port of an endpoint, in the domain's format";
    PINION_INFO("address {} of {} is {}", i, count, reason);
    if (reports_events_) events_->push_error({&fid, context, i, FI_EINVAL, FI_EINVAL}, reason);
  }
  if (!reports_events_) return static_cast<int>(inserted);
  events_->push(FI_AV_COMPLETE, {&fid, context, inserted});
  return 0;
}

int Av::insert(const void* addresses, size_t count, fi_addr_t* indices, uint64_t flags, void* context) {
  if (addresses == nullptr && count != 0) return -FI_EINVAL;
  const auto* next = static_cast<const char*>(addresses);
  return insert_each(count, indices, flags, context,
                     [&](size_t /*position*/) { return domain_->address_format().read_next(next); });
}

int Av::insert_service(const char* node, const char* service, fi_addr_t* index, uint64_t flags,
                       void* context) {
  return insert_symmetric(node, 1, service, 1, index, flags, context);
}

int Av::insert_symmetric(const char* node, size_t nodes, const char* service, size_t services,
                         fi_addr_t* indices, uint64_t flags, void* context) {
  if (node == nullptr || nodes > INT_MAX || services > UINT16_MAX) return -FI_EINVAL;
  std::optional<Address> first;
  return insert_each(
      nodes * services, indices, flags, context, [&](size_t position) -> std::optional<Address> {
        const size_t step = position % services;
        if (step == 0)
          first = later_node(node, position / services, service, domain_->address_format().family());
        if (!first || first->port + step > UINT16_MAX) return std::nullopt;
        Address address = *first;
        address.port += step;
        return address;
      });
}

int Av::remove(fi_addr_t* indices, size_t count, uint64_t flags) {
  if (flags != 0) return -FI_EBADFLAGS;
  if (indices == nullptr && count != 0) return -FI_EINVAL;
  const Guard guard(domain_->lock());
  int result = 0;
  for (const fi_addr_t index : std::span(indices, count)) {
    if (!table_.remove(index)) {
      result = -FI_EINVAL;
      continue;
    }
    visit_engines(endpoints_, [index](Engine& engine) { engine.address_removed(index); });
  }
  return result;
}

void Av::release() {
  const Guard guard(domain_->lock());
  domain_->shared_ports().drop(this);
}

int Av::lookup(fi_addr_t index, void* address, size_t* length) {
  const Guard guard(domain_->lock());
  const auto found = table_.at(table_.split(index).index);
  if (!found) return -FI_EINVAL;
  // By fi_av(3), an address that does not fit is cut.
  const int result = domain_->address_format().write(*found, address, length);
  return result == -FI_ETOOSMALL ? 0 : result;
}

const char* Av::describe(const void* address, char* buffer, size_t* length) {
  if (length == nullptr) return nullptr;
  if (buffer == nullptr) *length = 0;
  if (const auto known = domain_->address_format().read(address)) {
    AddressFormat(FI_ADDR_STR).write(*known, buffer, length);
  } else {
    *length = std::snprintf(buffer, *length, "unknown") + 1;
  }
  return buffer;
}

}  // namespace pinion
