// Sizes and buffer shapes that the tests of messages and RMA share.
#pragma once

#include <sys/uio.h>

#include <random>
#include <span>
#include <vector>

#include "api/harness/rank.h"

namespace pinion::test {

inline constexpr uint64_t cq_data = 0xfeed'0123'4567'89ab;
inline constexpr size_t rendezvous_bytes = 300 * kib;

// At least one size for each way that data travels: inline, eager, in segments and by rendezvous.
inline std::vector<size_t> size_classes() { return {0, 1, 40, 1000, 5000, 20'000, 70'000, rendezvous_bytes}; }

// Thresholds are powers of two, with or without a header, and the tests are not told which.
inline std::vector<size_t> sizes_around_thresholds() {
  std::vector<size_t> sizes;
  for (size_t size = 0; size <= scaled<size_t>(520, 130); ++size) sizes.push_back(size);
  for (size_t power = 256; power <= scaled(4 * mib, 512 * kib); power *= 2) {
    const size_t longest_header = power <= scaled(64 * kib, 16 * kib) ? 64 : 0;
    for (size_t edge = power - longest_header; edge <= power; edge += 8) {
      sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
    }
  }
  return sizes;
}

// A message in pieces of uneven length, each in its own allocation. The second of four is empty.
class Pieces {
 public:
  Pieces(std::span<const uint8_t> whole, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      const size_t share = count == 4 && i == 1 ? 0 : whole.size() / (i + 3);
      const size_t length = i + 1 == count ? whole.size() : share;
      Bytes& piece = pieces_.emplace_back(whole.first(length));
      iov.push_back({piece.data(), length});
      whole = whole.subspan(length);
    }
  }

  [[nodiscard]] std::vector<uint8_t> joined() const {
    std::vector<uint8_t> whole;
    for (const Bytes& piece : pieces_) {
      const std::vector<uint8_t> part = piece.on_host();
      whole.insert(whole.end(), part.begin(), part.end());
    }
    return whole;
  }

  void spoil() {
    for (Bytes& piece : pieces_) wipe(piece, 0xff);
  }

  std::vector<iovec> iov;

 private:
  std::vector<Bytes> pieces_;
};

template <class T>
std::span<uint8_t> bytes_in(T& value) {
  return {reinterpret_cast<uint8_t*>(&value), sizeof value};
}

template <class T>
std::span<uint8_t> bytes_in(Value<T>& value) {
  return bytes_in(*value.data());
}

template <class T>
std::span<uint8_t> bytes_in(Array<T>& values) {
  return {reinterpret_cast<uint8_t*>(values.data()), values.size() * sizeof(T)};
}

// The same sequence in every rank and every run.
inline std::mt19937_64 seeded(uint64_t seed) { return std::mt19937_64(seed); }

// Long enough for a completion that should not come to show itself.
inline Clock::duration quiet_time() { return scaled(30ms, 100ms); }

inline void await_unexpected(Endpoint& endpoint, uint64_t count, Where where = {}) {
  endpoint.poll_until([&] { return endpoint.stats().unexpected_messages >= count; }, where);
}

inline ssize_t send_with(Endpoint& from, fi_addr_t peer, std::span<uint8_t> bytes, uint64_t tag,
                         uint64_t flags) {
  const iovec buffer{bytes.data(), bytes.size()};
  const fi_msg_tagged message{&buffer, nullptr, 1, peer, tag, 0, bytes.data(), cq_data};
  return fi_tsendmsg(from.ep, &message, flags);
}

// A round trip in each direction, to show that a pair still works.
inline void expect_messages_flow(Rank& r, int peer, Where where = {}) {
  constexpr uint64_t tag = 0xf10;
  for (const size_t size : {size_t{8}, rendezvous_bytes}) {
    const Bytes out = pattern(size, r.rank);
    Bytes in(size);
    r.start_receive(peer, in, tag, where);
    r.send(peer, out, tag, where);
    r.complete(in.data(), where);
    EXPECT_TRUE(holds(in, peer));
  }
}

// For a test in which a rank that makes no calls must also do nothing.
inline Job without_helper() { return {.settings = {{"FI_PINION_PROGRESS", "manual"}}}; }

inline void thread_safe(fi_info& hints) { hints.domain_attr->threading = FI_THREAD_SAFE; }

// Sanitizers keep freed memory, so resident sizes mean nothing under them.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

inline void expect_resident_within(size_t before, size_t growth, Where where = {}) {
  const size_t now = resident_bytes();
  if (sanitized || now <= before + growth) return;
  ADD_FAILURE_AT(where.file, where.line) << "grew by " << now - before << " bytes, more than " << growth;
}

}  // namespace pinion::test
