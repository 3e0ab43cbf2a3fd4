// The counter object: reading, changing and waiting on a count of completions.
#pragma once

#include "core/counter.h"
#include "prov/wait/waitable.h"

namespace pinion {

class Cntr final : public FidObject<Cntr, fid_cntr, FI_CLASS_CNTR>, public Waitable {
 public:
  Cntr(Domain& domain, const fi_cntr_attr& attributes, void* context);

  int control(int command, void* argument) override;

  // Needs the lock.
  [[nodiscard]] Counter& counter() noexcept { return counter_; }

 private:
  uint64_t read();
  uint64_t read_errors();
  template <void (Counter::*Change)(uint64_t) noexcept>
  int change(uint64_t value);
  int wait(uint64_t threshold, int timeout_ms);

  void release() override;
  WakeList& sleepers() noexcept override { return counter_.sleepers(); }
  bool has_events(Reading& seen) noexcept override;
  bool must_not_sleep() noexcept override { return has_events(seen_); }

  Counter counter_;
  Reading seen_;              // by the last read or fi_trywait
  uint64_t read_errors_ = 0;  // the errors that the application has been told of
};

}  // namespace pinion
