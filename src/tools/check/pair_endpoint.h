// One side's endpoint in a test of `check` or `doctor`, used as an application would use it.
#pragma once

#include <rdma/fi_rma.h>

#include <span>
#include <string>

#include "tools/check/messages.h"
#include "tools/trial_domain.h"

namespace pinion::check {

using Bytes = std::span<std::byte>;

// Ends a test.
struct Failure : std::runtime_error {
  Failure(Fault kind, const std::string& detail) : std::runtime_error(detail), fault(kind) {}
  Fault fault;
};

inline constexpr const char* partner_gone = "the other end gave up";

// Zeroed pages. They are never freed, since a failed test may leave operations on them; its process ends
// soon.
Bytes allocate_pages(size_t bytes);

// A region of this side, and the one that the other side registered at the same time.
struct RegionPair {
  Bytes own;
  FabricObject<fid_mr> registration;
  uint64_t remote_address = 0;
  uint64_t remote_key = 0;
};

// Its calls throw Failure.
class PairEndpoint {
 public:
  // `partner` reaches the other side without the fabric.
  PairEndpoint(const Order& order, Connection& partner);

  [[nodiscard]] bool is_first() const { return first_; }
  [[nodiscard]] std::string monitor() const;
  [[nodiscard]] uint64_t messages_on(fi_pinion_link link) const;
  // For two sides on one core. It would spoil a measurement.
  void yield_while_waiting() { yields_ = true; }

  // Returns what the other side passed to the same call, and serves the endpoint until then.
  std::string exchange(const std::string& text);
  void meet() { exchange(""); }
  RegionPair share(size_t bytes);

  // These start an operation.
  void send(Bytes buffer);
  void receive(Bytes buffer);
  void write(Bytes buffer, const RegionPair& regions);
  void read(Bytes buffer, const RegionPair& regions);
  // On the region's first word. `words` holds the operand, the value to compare with, and room for the
  // result.
  void fetch_add(uint64_t* words, const RegionPair& regions);
  void compare_swap(uint64_t* words, const RegionPair& regions);

  // For all that were started.
  void wait();
  // For the one that was started. True if it ended in an error.
  bool wait_for_refusal();

 private:
  void post(const char* call, const auto& operation);
  // Returns the text of an error entry, or nothing.
  std::string poll_queue();
  void progress();
  void check_clock();

  Connection& partner_;
  bool first_;
  bool yields_ = false;
  uint64_t timeout_ns_;
  TrialDomain trial_;
  FabricObject<fid_av> av_;
  FabricObject<fid_cq> cq_;
  FabricObject<fid_ep> ep_;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
  size_t pending_ = 0;
  uint64_t last_progress_ns_ = 0;
};

}  // namespace pinion::check
