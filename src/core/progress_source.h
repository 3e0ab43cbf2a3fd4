// The interface through which queues, counters and the progress thread drive an endpoint.
#pragma once

namespace pinion {

// Calls are serialised by the domain's lock.
class ProgressSource {
 public:
  // Returns whether anything happened.
  virtual bool progress() noexcept = 0;
  // A descriptor that becomes readable, after prepare_sleep, when progress has work. Throws Error.
  [[nodiscard]] virtual int wait_fd() = 0;
  // False if progress has work already.
  [[nodiscard]] virtual bool prepare_sleep() noexcept = 0;

 protected:
  ~ProgressSource() = default;
};

}  // namespace pinion
