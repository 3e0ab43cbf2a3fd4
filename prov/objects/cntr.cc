#include "prov/objects/cntr.h"

#include <utility>

namespace pinion {

template <void (Counter::*Change)(uint64_t) noexcept>
int Cntr::change(uint64_t value) {
  const Guard guard(lock_);
  (counter_.*Change)(value);
  // Errors that the application sets do not end its next wait.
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
  const Guard guard(domain().lock());
  domain().remove_region_counter(*this);
}

uint64_t Cntr::read() {
  uint64_t value = 0;
  poll_with([&] {
    progress();
    value = counter_.value();
    return std::exchange(seen_.first, value) != value;
  });
  return value;
}

uint64_t Cntr::read_errors() {
  const Guard guard(lock_);
  progress();
  return read_errors_ = seen_.second = counter_.errors();
}

// An error that came before the wait ends it too, once: the threshold may be out of reach because of it.
// Programs wait on counters that they opened with FI_WAIT_NONE, and nothing here needs a wait object.
int Cntr::wait(uint64_t threshold, int timeout_ms) {
  std::optional<uint64_t> errors_before;
  bool failed = false;
  const auto done = [&] {
    if (!errors_before) errors_before = read_errors_;
    if (counter_.value() >= threshold) return true;
    failed = counter_.errors() != errors_before;
    if (failed) read_errors_ = counter_.errors();
    return failed;
  };
  const int result = wait_until(std::cref(done), timeout_ms);
  return failed ? -FI_EAVAIL : result;
}

bool Cntr::has_events(Reading& seen) noexcept {
  const Reading now{counter_.value(), counter_.errors()};
  return std::exchange(seen, now) != now;
}

// fi_cntr(3) defines no flag for a counter.
int Cntr::control(int command, void* argument) {
  if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return wait_object_.control(command, argument);
  auto* flags = static_cast<uint64_t*>(argument);
  if (flags == nullptr) return -FI_EINVAL;
  if (command == FI_GETOPSFLAG) *flags = 0;
  return *flags == 0 ? 0 : -FI_EBADFLAGS;
}

}  // namespace pinion
