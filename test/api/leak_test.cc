// Nothing is left behind: the census, requests of large operations, and allocations of small ones.
#include <dlfcn.h>

#include <cstdlib>

#include "api/transfers.h"

namespace {

thread_local uint64_t allocations = 0;

}  // namespace

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the sanitizers' own hook
extern "C" [[gnu::visibility("default")]] void __sanitizer_malloc_hook(const volatile void*, size_t) {
  ++allocations;
}
#else
// Counts the calls of the whole process, the plugin's included, and passes them on.
#define COUNTED(name, ...)                                                               \
  static const auto next = reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name)); \
  ++allocations;                                                                         \
  return next(__VA_ARGS__)

#pragma GCC visibility push(default)
extern "C" {
void* malloc(size_t size) noexcept { COUNTED(malloc, size); }
void* calloc(size_t nmemb, size_t size) noexcept { COUNTED(calloc, nmemb, size); }
void* aligned_alloc(size_t alignment, size_t size) noexcept { COUNTED(aligned_alloc, alignment, size); }
}
#pragma GCC visibility pop
#endif

namespace pinion::test {
namespace {

// Uses no helper that allocates. Every other receive is posted after its message has arrived.
void small_round_trips(Rank& r, int count) {
  const auto complete = [&] {
    fi_cq_tagged_entry entry{};
    while (fi_cq_read(r.cq, &entry, 1) != 1) relax();
  };
  uint64_t out = 0;
  uint64_t in = 0;
  for (int i = 0; i < count; ++i) {
    if (i % 2 == 0) must(fi_trecv(r.ep, &in, sizeof in, nullptr, r.other, i, 0, &in));
    must(fi_tsend(r.ep, &out, sizeof out, nullptr, r.other, i, &out));
    complete();
    while (i % 2 == 1 && r.stats().unexpected_messages == 0) {
      std::ignore = fi_cq_read(r.cq, nullptr, 0);
      relax();
    }
    if (i % 2 == 1) must(fi_trecv(r.ep, &in, sizeof in, nullptr, r.other, i, 0, &in));
    complete();
  }
}

TEST(Allocations, ASmallMessageMakesNone) {
  run_ranks([](Rank& r) {
    const uint64_t at_start = allocations;
    { const Domain control; }
    ASSERT_GT(allocations, at_start) << "allocations are not being counted";
    r.connect_all();
    small_round_trips(r, 20);
    const uint64_t before = allocations;
    const uint64_t pool_bytes = r.stats().pool_peak_bytes;
    small_round_trips(r, scaled(5000, 300));
    EXPECT_EQ(allocations - before, 0U);
    EXPECT_LT(r.stats().pool_peak_bytes, pool_bytes + kib);
  });
}

// The peer and length of each kind of request.
using Listing = std::map<std::string, std::pair<std::string, uint64_t>>;

TEST(Census, ListsEachLiveRequestWithItsPeerAndAge) {
  run_ranks([](Rank& r) {
    Bytes large(rendezvous_bytes);
    Bytes small(11);
    r.connect_all();
    if (r.rank == 1) {
      r.hear(0);
      r.receive(0, large);
      return r.send(0, small);
    }
    r.start_send(1, large);
    r.start_receive(FI_ADDR_UNSPEC, small);
    r.poll_for(300ms);
    Listing listing;
    const auto note = [](const fi_pinion_request* q, void* out) {
      (*static_cast<Listing*>(out))[q->kind] = {q->peer, q->length};
      EXPECT_STRNE(q->state, "");
      EXPECT_STRNE(q->waiting_for, "");
      EXPECT_GE(q->age_ns, 100'000'000U);
      EXPECT_LT(q->age_ns, 180'000'000'000U);
      EXPECT_EQ(q->leaked, 0);
    };
    EXPECT_EQ(r.home->ops->census(r.ep, note, &listing), 3);
    EXPECT_EQ(r.stats().live_requests, 3U);
    const std::string peer = r.names[1].ip() + ":" + r.names[1].port();
    const Listing expected{
        {"receive", {"any", small.size()}}, {"send", {peer, large.size()}}, {"source", {peer, large.size()}}};
    EXPECT_EQ(listing, expected);
    r.tell(1);
    r.complete_all(2);
  });
}

TEST(Census, ARequestLeftOnPurposeFailsTheTest) {
  const Outcome outcome = collect_ranks({.job = {.ranks = 1}}, [](Rank& r) {
    static std::array<uint8_t, 77> room;
    r.start_receive(0, room);
    r.settle_time = 50ms;
  });
  ASSERT_EQ(outcome.failures.size(), 1U);
  EXPECT_PRED2(contains, outcome.failures[0].text, "the census is not empty:\nreceive of 77 bytes");
}

TEST(Census, CloseDropsPendingWorkSilentlyAndTouchesItsBuffersNoMore) {
  run_ranks({.job = {.may_warn = {"closed"}}}, [](Rank& r) {
    r.connect_all();
    Bytes bytes = pattern(scaled(32 * mib, 2 * mib), r.rank);
    if (r.rank == 0) {
      r.start_send(1, bytes);
      r.result(bytes.data());
      r.tell(1);
      return;
    }
    Bytes never(8);
    await_unexpected(r, 1);
    r.start_receive(0, never, 1);
    r.start_receive(0, bytes);
    std::ignore = fi_cq_read(r.cq, nullptr, 0);
    r.drop();
    wipe(bytes);
    r.hear(0);
    EXPECT_TRUE(all_zero(bytes));
    r.poll();
    std::erase_if(r.completions,
                  [&](const Completion& c) { return c.op_context == bytes.data() && c.err == 0; });
  });
}

// One window of 64 each of puts, gets, accumulates and get-accumulates.
void one_sided_window(Rank& r, Target at, const Bytes& out, Bytes& in) {
  constexpr size_t window = 64;
  const size_t words = out.size() / 8;
  for (size_t i = 0; i < window; ++i) {
    r.start_write(1, out, at);
    r.start_read(1, in, at);
    const Target sums = at + out.size();
    r.post([&] {
      return fi_atomic(r.ep, out.data(), words, nullptr, 1, sums.address, at.key, FI_UINT64, FI_SUM, &r);
    });
    r.post([&] {
      return fi_fetch_atomic(r.ep, out.data(), words, nullptr, in.data(), nullptr, 1, sums.address, at.key,
                             FI_UINT64, FI_SUM, &r);
    });
  }
  r.complete_all(4 * window);
}

TEST(Regression, rendezvous_leak) {
  run_ranks({.job = {.deadline_s = 120}}, [](Rank& r) {
    constexpr size_t size = 16 * kib + 8;
    const uint64_t windows = scaled(sanitized ? 50 : 2000, 4);
    Array<uint64_t> memory(2 * size / 8);
    const Region region(r.domain, memory.data(), 2 * size);
    const Target target = r.exchange(region.target)[1];
    Bytes out(size);
    Bytes in(size);
    set_value(out[size - 8], 1);
    const auto run = [&](uint64_t count) {
      for (uint64_t i = 0; r.rank == 0 && i < count; ++i) one_sided_window(r, target, out, in);
      r.barrier();
      r.settle();
    };
    const uint64_t warm_up = windows / 10 + 1;
    run(warm_up);
    const fi_pinion_endpoint_stats before = r.stats();
    const size_t resident = resident_bytes();
    r.barrier();
    run(windows);
    EXPECT_EQ(r.stats().live_requests, 0U);
    EXPECT_EQ(r.stats().pool_in_use_bytes, 0U);
    EXPECT_LE(r.stats().pool_peak_bytes, before.pool_peak_bytes + 4 * 64 * size);
    expect_resident_within(resident, 4 * 64 * size);
    EXPECT_EQ(memory.on_host().back(), r.rank == 1 ? (warm_up + windows) * 128 : 0);
  });
}

}  // namespace
}  // namespace pinion::test
