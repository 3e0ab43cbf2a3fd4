#include "prov/objects/mr.h"

#include <endian.h>

#include <bit>
#include <cstring>

#include "base/os/fault_guard.h"
#include "memory/mappings.h"
#include "prov/objects/endpoint.h"

namespace pinion {
namespace {

Access access_of(uint64_t flags) noexcept {
  Access access = Access::local_read;
  if ((flags & (FI_RECV | FI_READ | FI_REMOTE_WRITE)) != 0) access = access | Access::local_write;
  if ((flags & FI_REMOTE_READ) != 0) access = access | Access::remote_read;
  if ((flags & FI_REMOTE_WRITE) != 0) access = access | Access::remote_write;
  return access;
}

[[noreturn]] void refuse_range(int code, const iovec& range, const char* reason) {
  throw Error(code, fmt::format("cannot register {} bytes at {}: {}", range.iov_len, range.iov_base, reason));
}

// What pinning would have found out. Without it, a peer's access to a bad region would crash this process.
void check_unpinned(const iovec& range, Access access) {
  const auto address = reinterpret_cast<uintptr_t>(range.iov_base);
  const Range pages = Range{address, address + range.iov_len}.whole_pages();
  if (!is_mapped(pages)) refuse_range(FI_EFAULT, range, "part of the range is not mapped");
  const bool writes = allows(access, Access::remote_write);
  if (is_remote(access) && !is_accessible(pages, writes)) {
    refuse_range(FI_EFAULT, range,
                 writes ? "part of the range is not writable" : "part of the range is not readable");
  }
}

void check_bounds(const iovec& range) {
  const auto address = reinterpret_cast<uintptr_t>(range.iov_base);
  if (address == 0) refuse_range(FI_EINVAL, range, "the address is null");
  if (range.iov_len > max_message_bytes || address + range.iov_len < address) {
    refuse_range(FI_EINVAL, range, "no address space is that large");
  }
}

void warn_unpinned(const iovec& range) {
  PINION_WARN("a region of {} bytes could not be pinned: RMA to it goes as packets, which is slower",
              range.iov_len);
}

// For pages that stay. `pin` takes the cache, if there is one, and returns what that gave.
template <class Pinning>
void pin_or_check(Domain& domain, const iovec& range, Access access, Pinning pin) {
  check_bounds(range);
  RegistrationCache* cache = domain.nic().cache();
  if (cache != nullptr) {
    const int result = pin(*cache);
    if (result == 0) return;
    if (result != -FI_ENOMEM) throw Refusal(-result, "the range cannot be registered");
  }
  check_unpinned(range, access);
  if (cache != nullptr && is_remote(access)) warn_unpinned(range);
}

// For a region that peers cannot reach, or whose key holds the adapter's. Empty if it must do without.
Pin pin_range(Domain& domain, const iovec& range, Access access) {
  Pin pin;
  // The cache follows pages that are replaced, which a pin cannot.
  if (range.iov_len == 0 || (!is_remote(access) && !domain.pages_stay())) return pin;
  pin_or_check(domain, range, access, [&](RegistrationCache& cache) {
    const bool exact = is_remote(access) && domain.settings().mr_close == MrClose::revoke;
    return exact ? cache.register_exact(range.iov_base, range.iov_len, access, pin)
                 : cache.acquire(range.iov_base, range.iov_len, access, pin);
  });
  return pin;
}

Backing backing_of(const iovec& range, Access access) noexcept {
  const Range addresses = Range::of(range.iov_base, range.iov_len);
  const bool usable = addresses.size() == range.iov_len &&
                      is_usable(addresses.whole_pages(), allows(access, Access::remote_write));
  return usable ? Backing::replaceable : Backing::sparse;
}

// For a region that peers must ask about.
RegionTerms terms_for(Domain& domain, const iovec& range, Access access, uint64_t requested_key) {
  const MrMode mode = domain.regions().mode();
  RegionTerms terms;
  if (mode.chosen_keys) terms.chosen_key = requested_key;
  if (range.iov_len == 0) return terms;
  const auto lease = [&](RegistrationCache& cache) {
    return cache.lease(range.iov_base, range.iov_len, access, !mode.unallocated, terms.lease);
  };
  if (!mode.unallocated) {
    pin_or_check(domain, range, access, lease);
    return terms;
  }
  if (range.iov_len - 1 > UINTPTR_MAX - reinterpret_cast<uintptr_t>(range.iov_base))
    refuse_range(FI_EINVAL, range, "no address space is that large");
  FaultGuard::install();
  terms.backing = backing_of(range, access);
  RegistrationCache* cache = terms.backing == Backing::replaceable ? domain.nic().cache() : nullptr;
  if (cache == nullptr) return terms;
  if (lease(*cache) != 0) {
    warn_unpinned(range);
  } else if (!terms.lease) {
    PINION_INFO(
        "no monitor can watch the {} bytes at {}, and mr_mode lacks FI_MR_ALLOCATED: RMA to them goes as "
        "packets",
        range.iov_len, range.iov_base);
  }
  return terms;
}

int register_attributes(Domain& domain, const fi_mr_attr* given, uint64_t flags, fid_mr** opened) {
  if (given == nullptr) return -FI_EINVAL;
  const size_t count = given->iov_count;
  require(opened != nullptr && count <= 1 && (given->mr_iov != nullptr || count == 0), FI_EINVAL,
          "a memory region is one range");
  require(given->offset == 0, FI_EINVAL, "the offset of a memory region must be 0");
  // fi_mr(3) says to ignore `iface` without FI_HMEM, and callers leave it unset.
  MemoryOrigin origin{.iface = domain.device_memory().serves_gpus() ? std::bit_cast<int>(given->iface) : 0};
  iovec range{};
  if (count != 0 && (flags & mr_dmabuf) != 0) {
    const auto& part = *reinterpret_cast<const DmabufRange*>(given->mr_iov);
    require(part.fd >= 0, FI_EBADF, "FI_MR_DMABUF needs a descriptor");
    range = {Range::of(reinterpret_cast<uintptr_t>(part.base) + part.offset, 0).address(), part.length};
    origin.dmabuf = {part.fd, part.offset};
  } else if (count != 0) {
    range = *given->mr_iov;
  }
  *opened =
      new Mr(domain, range, origin, given->access, given->requested_key, flags & ~mr_dmabuf, given->context);
  return 0;
}

int register_vector(Domain& domain, const iovec* ranges, size_t count, uint64_t access, uint64_t offset,
                    uint64_t requested_key, uint64_t flags, fid_mr** opened, void* context) {
  require((flags & mr_dmabuf) == 0, FI_EBADFLAGS, "FI_MR_DMABUF is for fi_mr_regattr");
  fi_mr_attr attributes{};
  attributes.mr_iov = ranges;
  attributes.iov_count = count;
  attributes.access = access;
  attributes.offset = offset;
  attributes.requested_key = requested_key;
  attributes.context = context;
  return register_attributes(domain, &attributes, flags, opened);
}

int register_buffer(Domain& domain, const void* buffer, size_t length, uint64_t access, uint64_t offset,
                    uint64_t requested_key, uint64_t flags, fid_mr** opened, void* context) {
  const iovec range{const_cast<void*>(buffer), length};
  return register_vector(domain, &range, 1, access, offset, requested_key, flags, opened, context);
}

}  // namespace

fi_ops_mr registration_ops{.size = sizeof(fi_ops_mr),
                           .reg = Shim<&register_buffer>::call,
                           .regv = Shim<&register_vector>::call,
                           .regattr = Shim<&register_attributes>::call};

Mr::Mr(Domain& domain, const iovec& range, const MemoryOrigin& origin, uint64_t access,
       uint64_t requested_key, uint64_t flags, void* context)
    : FidObject(context), domain_(domain) {
  require((flags & ~(FI_RMA_EVENT | FI_HMEM_HOST_ALLOC | FI_HMEM_DEVICE_ONLY)) == 0, FI_EBADFLAGS,
          "unknown memory region flags");
  const Access rights = access_of(access);
  domain.lock().refuse_if_inherited();
  // Pinning is slow, so threads do it side by side.
  const bool is_asked_about = is_remote(rights) && !domain.regions().mode().is_basic();
  Pin pin;
  RegionTerms terms;
  if (domain.device_memory().prepare_region(range, rights, origin, !is_asked_about, pin, terms)) {
    if (is_asked_about && domain.regions().mode().chosen_keys) terms.chosen_key = requested_key;
  } else if (is_asked_about) {
    terms = terms_for(domain, range, rights, requested_key);
  } else {
    pin = pin_range(domain, range, rights);
  }
  const Guard guard(domain.lock());
  region_ = &domain.add_region(range, rights, std::move(pin), (flags & FI_RMA_EVENT) != 0, std::move(terms));
  mem_desc = std::bit_cast<void*>(region_->key);
  key = domain.regions().mode().chosen_keys ? requested_key : region_->key;
  try {
    if (Eq* events = domain.registration_events()) events->push(FI_MR_COMPLETE, {&fid, context});
  } catch (...) {
    domain.remove_region(*region_);
    throw;
  }
}

int Mr::bind(struct fid* other, uint64_t flags) {
  // A region serves every endpoint of its domain already.
  if (const Endpoint* endpoint = Endpoint::from(other))
    return &endpoint->domain() == domain_.get() ? 0 : -FI_EDOMAIN;
  Cntr* counter = Cntr::from(other);
  require(counter != nullptr && !counter_, FI_EINVAL, "a memory region takes one counter");
  require(&counter->domain() == domain_.get(), FI_EDOMAIN, "the counter belongs to another domain");
  require(flags == FI_REMOTE_WRITE, FI_EBADFLAGS, "the counter of a memory region counts FI_REMOTE_WRITE");
  const Guard guard(domain_->lock());
  domain_->add_region_counter(*counter);
  counter_ = Use(*counter);
  const Guard every_endpoint(counter->lock(), Guard::visit);
  region_->counter = &counter->counter();
  return 0;
}

int Mr::control(int command, void* argument) {
  if (command == FI_GET_RAW_MR) return give_raw_key(static_cast<const struct fi_mr_raw_attr*>(argument));
  return command == FI_ENABLE ? 0 : -FI_ENOSYS;
}

int Mr::give_raw_key(const struct fi_mr_raw_attr* request) const noexcept {
  if (request == nullptr || request->key_size == nullptr) return -FI_EINVAL;
  if (request->flags != 0) return -FI_EBADFLAGS;
  if (const int error = give_option(htole64(key), request->raw_key, request->key_size)) return error;
  if (request->base_addr != nullptr) *request->base_addr = region_->remote_address;
  return 0;
}

int map_raw_key(const struct fi_mr_map_raw* request) noexcept {
  uint64_t raw = 0;
  if (request == nullptr || request->raw_key == nullptr || request->key == nullptr ||
      request->key_size != sizeof raw) {
    return -FI_EINVAL;
  }
  if (request->flags != 0) return -FI_EBADFLAGS;
  std::memcpy(&raw, request->raw_key, sizeof raw);
  *request->key = le64toh(raw);
  return 0;
}

void Mr::release() {
  const Guard guard(domain_->lock());
  domain_->remove_region(*region_);
}

}  // namespace pinion
