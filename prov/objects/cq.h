// The completion queue object: reading entries in the format that was asked for, and waiting for them.
#pragma once

#include <atomic>
#include <optional>

#include "core/completion_queue.h"
#include "prov/objects/error_data.h"
#include "prov/wait/waitable.h"

namespace pinion {

class Cq final : public FidObject<Cq, fid_cq, FI_CLASS_CQ>, public Waitable {
 public:
  Cq(Domain& domain, fi_cq_attr& attributes, void* context);

  int control(int command, void* argument) override { return wait_object_.control(command, argument); }

  // Needs the lock.
  [[nodiscard]] CompletionQueue& queue() noexcept { return queue_; }

 private:
  template <class Entry>
  static fi_ops_cq* ops_for() noexcept;
  template <class Entry>
  ssize_t take(void* entries, size_t count, fi_addr_t* sources) noexcept;
  template <class Entry>
  ssize_t read_from(void* entries, size_t count, fi_addr_t* sources);
  template <class Entry>
  ssize_t read(void* entries, size_t count) noexcept;
  template <class Entry>
  ssize_t wait_from(void* entries, size_t count, fi_addr_t* sources, const void* condition, int timeout_ms);
  template <class Entry>
  ssize_t wait(void* entries, size_t count, const void* condition, int timeout_ms);
  ssize_t read_error(fi_cq_err_entry* entry, uint64_t flags);
  int signal();
  bool take_signal() noexcept;

  void release() override { close_wait_object(); }
  WakeList& sleepers() noexcept override { return queue_.sleepers(); }
  bool has_events(Reading& /*seen*/) noexcept override { return !queue_.empty(); }
  bool must_not_sleep() noexcept override { return take_signal() || !queue_.empty(); }

  CompletionQueue queue_;
  unsigned reads_ = 0;
  // fi_cq_signal takes no lock, so that calling it does not end the reader's bias.
  std::optional<Bell> signal_bell_;
  std::atomic<uint64_t> signals_sent_{0};
  uint64_t signals_taken_ = 0;
  ErrorData error_data_;
};

}  // namespace pinion
