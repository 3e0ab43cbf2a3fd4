#include "prov/objects/cq.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>

#include "prov/offer.h"

namespace pinion {
namespace {

// A read that finds entries ready polls only this often: enough that a program which always finds some
// cannot starve its peers.
constexpr unsigned reads_per_poll = 16;

static_assert(offsetof(Completion, flags) == offsetof(fi_cq_tagged_entry, flags) &&
              offsetof(Completion, length) == offsetof(fi_cq_tagged_entry, len) &&
              offsetof(Completion, buffer) == offsetof(fi_cq_tagged_entry, buf) &&
              offsetof(Completion, data) == offsetof(fi_cq_tagged_entry, data) &&
              offsetof(Completion, tag) == offsetof(fi_cq_tagged_entry, tag));

// API 1.20 added src_addr here, which the headers of this build may not know.
constexpr size_t error_source_offset = offsetof(fi_cq_err_entry, err_data_size) + sizeof(size_t);

}  // namespace

template <class Entry>
[[gnu::always_inline]] inline ssize_t Cq::take(void* entries, size_t count, fi_addr_t* sources) noexcept {
  const size_t ready = queue_.ready();
  if (ready == 0) {
    queue_.trim();
    return queue_.failure_is_next() ? -FI_EAVAIL : -FI_EAGAIN;
  }
  count = std::min(count, ready);
  if (entries == nullptr && count != 0) return -FI_EINVAL;
  for (size_t i = 0; i < count; ++i) {
    const Completion& completion = queue_.pop();
    std::memcpy(static_cast<Entry*>(entries) + i, &completion, sizeof(Entry));
    if (sources != nullptr) sources[i] = completion.source;
  }
  return static_cast<ssize_t>(count);
}

template <class Entry>
[[gnu::always_inline]] inline ssize_t Cq::read_from(void* entries, size_t count, fi_addr_t* sources) {
  ssize_t result = 0;
  poll_with([&]() __attribute__((always_inline)) {
    if (queue_.ready() == 0 || count == 0 || ++reads_ % reads_per_poll == 0) progress();
    result = take<Entry>(entries, count, sources);
    return result != -FI_EAGAIN;
  });
  return result;
}

template <class Entry>
ssize_t Cq::read(void* entries, size_t count) noexcept {
  // Caught here, so that the shim needs no frame of its own.
  return without_exceptions([&]() __attribute__((always_inline)) {
    return read_from<Entry>(entries, count, nullptr);
  });
}

// The threshold of FI_CQ_COND_THRESHOLD is only a hint, by fi_cq(3): the first entry ends the wait.
template <class Entry>
ssize_t Cq::wait_from(void* entries, size_t count, fi_addr_t* sources, const void* /*condition*/,
                      int timeout_ms) {
  if (!wait_object_.can_block()) return -FI_ENOSYS;
  std::optional<uint64_t> signals_before;
  ssize_t result = -FI_EAGAIN;  // also after a timeout or a signal
  const auto done = [&] {
    if (!signals_before) signals_before = signals_taken_;
    result = take<Entry>(entries, count, sources);
    return result != -FI_EAGAIN || take_signal() || signals_taken_ != signals_before;
  };
  wait_until(std::cref(done), timeout_ms);
  return result;
}

template <class Entry>
ssize_t Cq::wait(void* entries, size_t count, const void* condition, int timeout_ms) {
  return wait_from<Entry>(entries, count, nullptr, condition, timeout_ms);
}

template <class Entry>
fi_ops_cq* Cq::ops_for() noexcept {
  static fi_ops_cq table{.size = sizeof(fi_ops_cq),
                         .read = FastShim<&Cq::read<Entry>>::call,
                         .readfrom = FastShim<&Cq::read_from<Entry>>::call,
                         .readerr = Shim<&Cq::read_error>::call,
                         .sread = BlockingShim<&Cq::wait<Entry>>::call,
                         .sreadfrom = BlockingShim<&Cq::wait_from<Entry>>::call,
                         .signal = Shim<&Cq::signal>::call,
                         .strerror = describe_error};
  return &table;
}

Cq::Cq(Domain& domain, fi_cq_attr& attributes, void* context)
    : FidObject(context), Waitable(domain, attributes.wait_obj), queue_(attributes.size) {
  require((attributes.flags & ~FI_AFFINITY) == 0, FI_EBADFLAGS, "unknown completion queue flags");
  if (attributes.format == FI_CQ_FORMAT_UNSPEC) attributes.format = FI_CQ_FORMAT_CONTEXT;
  if (attributes.format == FI_CQ_FORMAT_CONTEXT) ops = ops_for<fi_cq_entry>();
  if (attributes.format == FI_CQ_FORMAT_MSG) ops = ops_for<fi_cq_msg_entry>();
  if (attributes.format == FI_CQ_FORMAT_DATA) ops = ops_for<fi_cq_data_entry>();
  if (attributes.format == FI_CQ_FORMAT_TAGGED) ops = ops_for<fi_cq_tagged_entry>();
  require(ops != nullptr, FI_EINVAL, "unknown completion queue format");
  if (wait_object_.can_block()) open_wait_object(signal_bell_.emplace().fd());
}

ssize_t Cq::read_error(fi_cq_err_entry* entry, uint64_t /*flags*/) {
  if (entry == nullptr) return -FI_EINVAL;
  const Guard guard(lock_);
  auto failure = queue_.pop_failure();
  if (!failure) return -FI_EAGAIN;
  auto* bytes = reinterpret_cast<std::byte*>(entry);
  std::memcpy(bytes, &failure->completion, sizeof(fi_cq_tagged_entry));
  entry->olen = failure->overflow_bytes;
  entry->err = entry->prov_errno = failure->error;
  const Fabric& fabric = domain().fabric();
  if (fabric.api_version >= FI_VERSION(1, 20)) {
    std::memcpy(bytes + error_source_offset, &failure->completion.source, sizeof(fi_addr_t));
  }
  if (failure->unknown_source) {
    std::array<char, max_error_data_bytes> address{};
    size_t length = address.size();
    domain().address_format().write(*failure->unknown_source, address.data(), &length);
    entry->prov_errno = unknown_source;
    error_data_.hand_over(fabric, {address.data(), length}, *entry);
    return 1;
  }
  const bool has_text = !failure->reason.empty();
  if (!has_text && entry->err == FI_ECANCELED) entry->prov_errno = operation_cancelled;
  if (!has_text && entry->err == FI_ENOMSG) entry->prov_errno = peek_missed;
  error_data_.hand_over(fabric, failure->reason, *entry);
  return 1;
}

int Cq::signal() {
  if (!signal_bell_) return -FI_ENOSYS;
  ++signals_sent_;
  signal_bell_->ring();
  return 0;
}

// Consumes pending calls of fi_cq_signal, and wakes the other readers. The count comes from the eventfd, so
// that the descriptor is readable exactly while a signal is pending.
bool Cq::take_signal() noexcept {
  eventfd_t rings = 0;
  if (signals_sent_ == signals_taken_ || !signal_bell_ || eventfd_read(signal_bell_->fd(), &rings) != 0) {
    return false;
  }
  signals_taken_ += rings;
  queue_.sleepers().wake_all();
  return true;
}

}  // namespace pinion
