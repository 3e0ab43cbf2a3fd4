// Reads of a peer's exposed memory by cross-memory attach. The reader copies the first half itself and offers
// the second to the peer, which pushes it if it happens to be polling; otherwise the reader takes it back.
#pragma once

#include <boost/container/static_vector.hpp>
#include <optional>

#include "link/link.h"
#include "link/local/connector.h"

namespace pinion::local {

class BulkReader {
 public:
  struct Result {
    uint64_t token;
    int error;
  };

  explicit BulkReader(Connection& connection) noexcept : connection_(connection) {}

  // As Channel::read.
  [[nodiscard]] ssize_t start(void* into, size_t length, RemoteBuffer from, uint64_t token) noexcept;
  [[nodiscard]] bool is_idle() const noexcept { return reads_.empty(); }
  [[nodiscard]] bool has_result() const noexcept;
  // Results come in the order of the reads.
  [[nodiscard]] std::optional<Result> take_result() noexcept;
  // Takes over from a pusher that has held its claim since the last call.
  void rescue_stalled() noexcept;
  // On return no more bytes of these reads land, and they have no result.
  void cancel(uint64_t token) noexcept;
  void cancel_all() noexcept;

 private:
  // The part of a read that one side copies.
  struct Share {
    std::byte* into;
    size_t length;
    RemoteBuffer from;
  };
  struct Read {
    uint64_t token;
    int error = 0;
    PushJob* job = nullptr;  // while the peer holds a claim on `pushed`
    Share pushed{};
    bool overdue = false;  // the claim has lasted through one rescue_stalled()
  };

  [[nodiscard]] int pull(const Share& share) noexcept;
  [[nodiscard]] int key_error(const Share& share) const noexcept;
  [[nodiscard]] ssize_t give_up(int error) noexcept;
  [[nodiscard]] bool expects_help() noexcept;
  [[nodiscard]] PushJob* free_job() noexcept;
  void offer(Read& read) noexcept;
  void settle(Read& read) noexcept;
  void take_over(Read& read) noexcept;
  [[nodiscard]] bool disarm(PushJob& job) const noexcept;
  void revoke(Read& read) noexcept;

  Connection& connection_;
  boost::container::static_vector<Read, 8> reads_;
  uint32_t unhelped_reads_ = 0;     // large ones, since the peer last took an offer
  int denied_ = 0;                  // the errno with which the kernel refuses attach
  std::optional<bool> can_disarm_;  // whether /proc shows the peer's threads; asked once
};

// Pushes what the peer has on offer. True if it claimed anything.
bool push_offered(Connection& connection, const EndpointMemory& own_memory) noexcept;

}  // namespace pinion::local
