// A reliable endpoint of any libfabric provider, opened the way an MPI would.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <array>
#include <cstdint>
#include <string>

#include "test/bench/process.h"

namespace pinion::bench {

class FabricEndpoint {
 public:
  // With a `sibling`, which must outlive it, it uses that one's domain.
  FabricEndpoint(const std::string& provider, uint64_t caps, uint64_t send_flags = 0,
                 fi_threading threading = FI_THREAD_DOMAIN, const FabricEndpoint* sibling = nullptr);
  FabricEndpoint(const FabricEndpoint&) = delete;
  ~FabricEndpoint();

  fi_addr_t meet(const SideChannel& other);
  fi_addr_t meet_itself();
  fid_mr* register_memory(void* address, size_t bytes);

  void poll() {
    const ssize_t count = fi_cq_read(cq_, entries_.data(), entries_.size());
    if (count > 0) {
      completed += count;
    } else if (count != -FI_EAGAIN) {
      fail_with_completion(count);
    }
  }
  void wait_for(uint64_t total) {
    while (completed < total) poll();
  }
  void post(auto call) {
    ssize_t result = 0;
    while ((result = call()) == -FI_EAGAIN) poll();
    if (result != 0) check(result, "posting an operation");
  }

  fi_info* info = nullptr;
  fid_av* av = nullptr;
  fid_ep* ep = nullptr;
  uint64_t completed = 0;

 private:
  using Name = std::array<char, 256>;

  [[nodiscard]] Name name() const;
  fi_addr_t insert(const Name& peer);
  void fail_with_completion(ssize_t result);

  fid_fabric* fabric_ = nullptr;  // null if the domain is a sibling's
  fid_domain* domain_ = nullptr;
  fid_cq* cq_ = nullptr;
  std::array<fi_cq_tagged_entry, 64> entries_{};
};

}  // namespace pinion::bench
