#pragma once

#include "core/counter.h"
#include "prov/wait/waitable.h"

namespace pinion {

class Cntr final : public FidObject<Cntr, fid_cntr, FI_CLASS_CNTR>, public Waitable {
 public:
  Cntr(Domain& domain, const fi_cntr_attr& attributes, void* context);

  int control(int command, void* argument) override { return wait_object_.control(command, argument); }

  Counter counter;

 private:
  uint64_t read();
  uint64_t read_errors();
  template <void (Counter::*Change)(uint64_t) noexcept>
  int change(uint64_t value);
  int wait(uint64_t threshold, int timeout_ms);

  void release() override;
  WakeList& sleepers() noexcept override { return counter.sleepers(); }
  bool take_news() noexcept override;

  uint64_t seen_value_ = 0;
  uint64_t seen_errors_ = 0;
  uint64_t read_errors_ = 0;
};

}  // namespace pinion
