#include "prov/objects/cntr.h"

#include <utility>

namespace pinion {

template <void (Counter::*Change)(uint64_t) noexcept>
int Cntr::change(uint64_t value) {
  const Guard guard(lock_);
  (counter.*Change)(value);
  // Whoever sets the errors knows of them.
  if (Change == &Counter::set_errors) read_errors_ = value;
  return 0;
}

Cntr::Cntr(Domain& domain, const fi_cntr_attr& attributes, void* context)
    : FidObject(context), Waitable(domain, attributes.wait_obj) {
  static fi_ops_cntr table{.size = sizeof(fi_ops_cntr),
                           .read = FastShim<&Cntr::read>::call,
                           .readerr = FastShim<&Cntr::read_errors>::call,
                           .add = Shim<&Cntr::change<&Counter::add>>::call,
                           .set = Shim<&Cntr::change<&Counter::set>>::call,
                           .wait = BlockingShim<&Cntr::wait>::call,
                           .adderr = Shim<&Cntr::change<&Counter::add_errors>>::call,
                           .seterr = Shim<&Cntr::change<&Counter::set_errors>>::call};
  require(attributes.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS, "counters count completions only");
  require(attributes.flags == 0, FI_EBADFLAGS, "unknown counter flags");
  ops = &table;
  open_wait_object(-1);
}

void Cntr::release() {
  close_wait_object();
  const Guard guard(lock_);
  domain().remove_driver(*this);
}

uint64_t Cntr::read() {
  uint64_t value = 0;
  poll_with([&] {
    progress();
    value = counter.value();
    return std::exchange(seen_value_, value) != value;
  });
  return value;
}

uint64_t Cntr::read_errors() {
  const Guard guard(lock_);
  progress();
  return read_errors_ = seen_errors_ = counter.errors();
}

// An error that came before the wait ends it too, once: the threshold may be out of reach because of it.
// Programs wait on counters that they opened with FI_WAIT_NONE, and nothing here needs a wait object.
int Cntr::wait(uint64_t threshold, int timeout_ms) {
  struct {
    uint64_t threshold;
    std::optional<uint64_t> errors_before;
    int result;
  } call{threshold, std::nullopt, -FI_ETIMEDOUT};
  wait_until(
      [this, &call] {
        if (!call.errors_before) call.errors_before = read_errors_;
        if (counter.value() >= call.threshold) {
          call.result = 0;
        } else if (counter.errors() != call.errors_before) {
          read_errors_ = counter.errors();
          call.result = -FI_EAVAIL;
        }
        return call.result != -FI_ETIMEDOUT;
      },
      timeout_ms);
  return call.result;
}

bool Cntr::take_news() noexcept {
  const bool news = seen_value_ != counter.value() || seen_errors_ != counter.errors();
  seen_value_ = counter.value();
  seen_errors_ = counter.errors();
  return news;
}

}  // namespace pinion
