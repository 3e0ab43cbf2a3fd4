// Reads and writes in every call form and size, fences, and keys that mean what they say.
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "api/transfers.h"

namespace pinion::test {
namespace {

// Without FI_RMA_EVENT the target need not hear of an access, which is another path.
const Options one_sided{.caps = FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_FENCE};
const Options with_events{.counters = FI_REMOTE_READ | FI_REMOTE_WRITE};

enum class Form : uint8_t { plain, vector, message, data, message_data, message_inject, inject, inject_data };

bool injects(Form form) { return form >= Form::message_inject; }
bool has_data(Form form) {
  return form == Form::data || form == Form::message_data || form == Form::inject_data;
}
bool contiguous(Form form) { return form == Form::plain || form == Form::data || form >= Form::inject; }

ssize_t write_in_form(fid_ep* ep, Form form, Pieces& out, size_t size, fi_addr_t to, Target at) {
  void* base = out.iov[0].iov_base;
  const fi_rma_iov remote{at.address, size, at.key};
  const fi_msg_rma message{out.iov.data(), nullptr, out.iov.size(), to, &remote, 1, &out, cq_data};
  const uint64_t flags =
      FI_COMPLETION | (has_data(form) ? FI_REMOTE_CQ_DATA : 0) | (injects(form) ? FI_INJECT : 0);
  switch (form) {
    case Form::plain:
      return fi_write(ep, base, size, nullptr, to, at.address, at.key, &out);
    case Form::vector:
      return fi_writev(ep, out.iov.data(), nullptr, out.iov.size(), to, at.address, at.key, &out);
    case Form::data:
      return fi_writedata(ep, base, size, nullptr, cq_data, to, at.address, at.key, &out);
    case Form::inject:
      return fi_inject_write(ep, base, size, to, at.address, at.key);
    case Form::inject_data:
      return fi_inject_writedata(ep, base, size, cq_data, to, at.address, at.key);
    default:
      return fi_writemsg(ep, &message, flags);
  }
}

ssize_t read_in_form(fid_ep* ep, Form form, Pieces& in, size_t size, fi_addr_t from, Target at) {
  const fi_rma_iov remote{at.address, size, at.key};
  const fi_msg_rma message{in.iov.data(), nullptr, in.iov.size(), from, &remote, 1, &in, 0};
  switch (form) {
    case Form::plain:
      return fi_read(ep, in.iov[0].iov_base, size, nullptr, from, at.address, at.key, &in);
    case Form::vector:
      return fi_readv(ep, in.iov.data(), nullptr, in.iov.size(), from, at.address, at.key, &in);
    default:
      return fi_readmsg(ep, &message, FI_COMPLETION);
  }
}

// Rank 0 works on the window of the next rank, which may be itself.
class Window {
 public:
  Window(Rank& r, size_t size)
      : r_(r),
        bytes_(size + 2 * margin),
        region_(r.domain, bytes_),
        target_(r.exchange(region_.target)[r.other]) {}

  void write(Form form, size_t size) {
    SCOPED_TRACE(testing::Message() << "write form " << static_cast<int>(form) << ", " << size << " bytes");
    wipe(around(size));
    r_.barrier();
    if (r_.rank == 0) {
      Pieces out(pattern(size, size), contiguous(form) ? 1 : 4);
      r_.post([&] { return write_in_form(r_.ep, form, out, size, r_.other, target_ + margin); });
      if (injects(form)) out.spoil();
      if (form < Form::inject) {
        EXPECT_EQ(r_.complete(&out).flags & (FI_RMA | FI_WRITE | FI_READ), FI_RMA | FI_WRITE);
      }
      if (!has_data(form)) send_fenced();
    }
    if (r_.other == 0) expect_written(form, size);
  }

  void read(Form form, size_t size) {
    SCOPED_TRACE(testing::Message() << "read form " << static_cast<int>(form) << ", " << size << " bytes");
    if (r_.other == 0) fill(around(size).subspan(margin), ~size);
    r_.barrier();
    if (r_.rank == 0) {
      Pieces in(Bytes(size), contiguous(form) ? 1 : 4);
      r_.post([&] { return read_in_form(r_.ep, form, in, size, r_.other, target_ + margin); });
      EXPECT_EQ(r_.complete(&in).flags & (FI_RMA | FI_WRITE | FI_READ), FI_RMA | FI_READ);
      ASSERT_TRUE(holds(in.joined(), ~size));
    }
    r_.barrier();
  }

 private:
  static constexpr size_t margin = 13;

  std::span<uint8_t> around(size_t size) { return std::span(bytes_).first(size + 2 * margin); }

  void send_fenced() {
    r_.post([&] { return send_with(r_, r_.other, bytes_in(signal_), 0, FI_COMPLETION | FI_FENCE); });
    r_.complete(&signal_);
  }

  void expect_written(Form form, size_t size) {
    if (has_data(form)) {
      const Completion got = r_.complete(nullptr);
      EXPECT_EQ(got.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
      EXPECT_EQ(got.data, cq_data);
    } else {
      r_.receive(0, bytes_in(signal_));
    }
    Bytes expected(size + 2 * margin);
    fill(std::span(expected).subspan(margin, size), size);
    ASSERT_TRUE(same(around(size), expected));
  }

  Rank& r_;
  Bytes bytes_;
  Region region_;
  Target target_;
  char signal_ = 0;
};

void access_in_every_form(Rank& r) {
  Window window(r, rendezvous_bytes);
  for (int index = 0; index <= static_cast<int>(Form::inject_data); ++index) {
    const auto form = static_cast<Form>(index);
    for (const size_t size : size_classes()) {
      if (!injects(form) || size <= r.info->tx_attr->inject_size) window.write(form, size);
      if (form <= Form::message) window.read(form, size);
    }
  }
  r.barrier();
}

TEST(Rma, InEveryFormAndSize) { run_ranks({.options = one_sided}, access_in_every_form); }

TEST(Rma, InEveryFormAndSizeWithEvents) { run_ranks({.options = with_events}, access_in_every_form); }

TEST(Rma, ToSelfInEveryFormAndSize) { run_ranks({.job = {.ranks = 1}}, access_in_every_form); }

TEST(Rma, AroundEveryThresholdAndHuge) {
  run_ranks({.options = one_sided}, [](Rank& r) {
    std::vector<size_t> sizes = sizes_around_thresholds();
    std::erase_if(sizes, [](size_t size) { return over_verbs() && size % 32 > 1; });
    sizes.push_back(scaled(48 * mib, 8 * mib) + 4321);
    Window window(r, sizes.back());
    for (const size_t size : sizes) {
      window.write(Form::plain, size);
      window.read(Form::plain, size);
    }
  });
}

TEST(Rma, ManyAtOnceInBothDirections) {
  run_ranks({.options = one_sided}, [](Rank& r) {
    const size_t count = scaled(3000, 600);
    constexpr size_t stride = 1500;
    Bytes inbox(count * stride);
    const Bytes shelf = pattern(inbox.size(), r.rank);
    Bytes fetched(inbox.size());
    const Region writable(r.domain, inbox, FI_REMOTE_WRITE);
    const Region readable(r.domain, shelf, FI_REMOTE_READ);
    const Target their_inbox = r.exchange(writable.target)[r.other];
    const Target their_shelf = r.exchange(readable.target)[r.other];
    for (size_t at = 0; at < inbox.size(); at += stride) {
      r.start_write(r.other, std::span(shelf).subspan(at, stride), their_inbox + at);
      r.start_read(r.other, std::span(fetched).subspan(at, stride), their_shelf + at);
    }
    r.complete_all(2 * count);
    r.barrier();
    EXPECT_TRUE(holds(inbox, r.other));
    EXPECT_TRUE(holds(fetched, r.other));
  });
}

TEST(Rma, OverVerbsNeedsNoHelpFromTheTargetAndCopiesNothing) {
  if (!over_verbs()) GTEST_SKIP() << "only an adapter works while the target does not";
  run_ranks({.options = one_sided}, [](Rank& r) {
    Bytes bytes(mib);
    const Region region(r.domain, bytes);
    const Target target = r.exchange(region.target)[1];
    if (r.rank == 0) {
      EXPECT_EQ(r.read(1, std::span(bytes).first(8), target), 0);
    }
    r.barrier();
    if (r.rank == 0) {
      r.stop(1);
      const uint64_t before = r.link_stats().zero_copy_bytes;
      EXPECT_EQ(r.write(1, pattern(mib, 1), target), 0);
      EXPECT_EQ(r.read(1, bytes, target), 0);
      EXPECT_EQ(r.link_stats().zero_copy_bytes - before, 2 * mib);
      r.resume(1);
    }
    r.barrier(Progress::no);
    EXPECT_TRUE(holds(bytes, 1));
  });
}

TEST(Rma, ADeliveryCompleteWriteIsVisibleWithoutAnotherPoll) {
  run_ranks({.options = one_sided}, [](Rank& r) {
    Bytes window(rendezvous_bytes + 1);
    const Region region(r.domain, window);
    const Target target = r.exchange(region.target)[1];
    for (const size_t size : size_classes()) {
      if (r.rank == 0) {
        EXPECT_EQ(r.write(1, pattern(size + 1, size), target), 0);
        r.tell(1);
      } else {
        for (; !r.has_news(0); relax()) r.poll();
        EXPECT_TRUE(holds(std::span(window).first(size + 1), size));
        r.hear(0);
      }
      r.barrier();
    }
  });
}

// Writes go by the adapter and atomics as packets, so only the fence orders them.
TEST(Rma, AFenceHoldsItsOperationAndThoseBehindIt) {
  run_ranks({.options = one_sided}, [](Rank& r) {
    Bytes window(mib);
    const Region region(r.domain, window);
    const Target target = r.exchange(region.target)[1];
    for (uint64_t round = 0; r.rank == 0 && round < scaled(40U, 4U); ++round) {
      const Bytes out = pattern(mib, round);
      std::vector<uint8_t> expected = out.on_host();
      Bytes in(mib);
      Value<uint8_t> one(1);
      const Target last = target + (mib - 1);
      const fi_ioc operand{one.data(), 1};
      const fi_rma_ioc word{last.address, 1, last.key};
      const fi_msg_atomic add{&operand, nullptr, 1, 1, &word, 1, FI_UINT8, FI_SUM, &one, 0};
      const iovec room{in.data(), mib};
      const fi_rma_iov whole{target.address, mib, target.key};
      const fi_msg_rma read{&room, nullptr, 1, 1, &whole, 1, &in, 0};
      r.post(
          [&] { return fi_write(r.ep, out.data(), mib, nullptr, 1, target.address, target.key, nullptr); });
      r.post([&] { return fi_atomicmsg(r.ep, &add, FI_COMPLETION | FI_FENCE); });
      r.post([&] { return fi_readmsg(r.ep, &read, FI_COMPLETION | FI_FENCE); });
      Value<uint8_t> behind;
      r.start_read(1, bytes_in(behind), last);
      r.complete_all(4);
      EXPECT_EQ(behind.get(), ++expected.back());
      ASSERT_TRUE(same(in, expected));
    }
    r.barrier();
  });
}

void limit_pinning(Process& process) {
  if (process.rank == 0) return;
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> none{};
  const rlimit limit{8 * mib, 8 * mib};
  if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0) GTEST_SKIP() << "memlock is below 8 MiB";
  must(syscall(SYS_capset, &header, none.data()));
}

TEST(Rma, WorksOnARegionThatCannotBePinned) {
  RankJob setup{.options = one_sided, .prepare = limit_pinning};
  setup.job.may_warn = {"pin"};
  const Outcome outcome = run_ranks(setup, [](Rank& r) {
    Window window(r, 24 * mib);
    for (const size_t size : size_classes()) {
      window.write(Form::plain, size);
      window.write(Form::message_data, size);
      window.read(Form::vector, size);
    }
  });
  if (outcome.skipped.empty()) {
    EXPECT_EQ(outcome.warnings.empty(), !over_verbs());
  }
}

// Pinning it would fault in every page, until the kernel killed a process.
void expect_to_stay_sparse(size_t bytes) {
  RankJob setup{.options = one_sided};
  setup.job.may_warn = {"pin"};
  run_ranks(setup, [bytes](Rank& r) {
    void* pages =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ASSERT_NE(pages, MAP_FAILED);
    const std::span sparse(static_cast<uint8_t*>(pages), bytes);
    const Region local_only(r.domain, sparse, FI_SEND | FI_RECV);
    const Region region(r.domain, sparse);
    Target last = r.exchange(region.target)[r.other];
    last.address += bytes - mib;
    EXPECT_EQ(r.write(r.other, pattern(mib, 3), last), 0);
    r.barrier();
    EXPECT_TRUE(holds(sparse.last(mib), 3));
    unsigned char middle_is_resident = 0;
    ASSERT_EQ(mincore(&sparse[bytes / 2 / mib * mib], 1, &middle_is_resident), 0);
    EXPECT_EQ(middle_is_resident & 1, 0);
  });
}

TEST(Rma, ASparseRegionAsLargeAsRamStaysSparse) {
  expect_to_stay_sparse(static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)));
}

TEST(Rma, ASparseRegionAsLargeAsItsCgroupStaysSparse) {
  const char* limit = std::getenv("TEST_CGROUP_BYTES");
  if (limit == nullptr) GTEST_SKIP() << "needs a cgroup whose limit is TEST_CGROUP_BYTES";
  expect_to_stay_sparse(std::stoull(limit));
}

const RankJob bad_keys{.options = one_sided};

// Tries a write, a read and an atomic of each size, and expects each of `denied` to fail.
void expect_denied(Rank& r, Target target, size_t size, uint64_t denied = FI_READ | FI_WRITE,
                   Where where = {}) {
  const testing::ScopedTrace trace(where.file, where.line, testing::Message() << size << " bytes");
  Bytes bytes = pattern(size, 9);
  if ((denied & FI_WRITE) != 0) {
    EXPECT_EQ(r.write(r.other, bytes, target, where), FI_EACCES);
    r.post([&] {
      return fi_atomic(r.ep, bytes.data(), size, nullptr, r.other, target.address, target.key, FI_UINT8,
                       FI_SUM, &r);
    });
    EXPECT_EQ(r.result(&r, where).err, FI_EACCES);
  }
  if ((denied & FI_READ) != 0) {
    EXPECT_EQ(r.read(r.other, bytes, target, where), FI_EACCES);
    EXPECT_TRUE(holds(bytes, 9));
  }
  Bytes fetched(size);
  r.post([&] {
    return fi_fetch_atomic(r.ep, bytes.data(), size, nullptr, fetched.data(), nullptr, r.other,
                           target.address, target.key, FI_UINT8, FI_SUM, &r);
  });
  EXPECT_EQ(r.result(&r, where).err, FI_EACCES);
  EXPECT_TRUE(all_zero(fetched));
}

// Rank 0 attempts accesses to the middle of the next rank's memory. None may change it or stop later traffic.
void with_guarded_region(uint64_t rights, const std::function<void(Rank&, Target, size_t)>& attempt) {
  for (const int ranks : scaled<std::vector<int>>({2, 1}, {2})) {
    run_ranks({.job = {.ranks = ranks}, .options = one_sided}, [&](Rank& r) {
      constexpr size_t guard = 5000;
      constexpr size_t length = 200 * kib + 100;
      const Bytes memory = pattern(length + 2 * guard, 1);
      Bytes spare(64);
      const Region region(r.domain, std::span(memory).subspan(guard, length), rights);
      const Region good(r.domain, spare);
      const Target target = r.exchange(region.target)[r.other];
      const Target good_target = r.exchange(good.target)[r.other];
      if (r.rank == 0) attempt(r, target, length);
      EXPECT_EQ(r.write(r.other, pattern(64, 2), good_target), 0);
      expect_messages_flow(r, r.other);
      r.barrier();
      EXPECT_TRUE(holds(memory, 1));
      EXPECT_TRUE(holds(spare, 2));
    });
  }
}

TEST(Keys, AreExactInRange) {
  with_guarded_region(remote_rights, [](Rank& r, Target target, size_t length) {
    expect_denied(r, target + -1ULL, 8);
    expect_denied(r, target + (length - 7), 8);
    expect_denied(r, target + length, 1);
    expect_denied(r, target, length + 1);
    expect_denied(r, {~0ULL - 3, target.key}, 8);
    Bytes whole(length);
    EXPECT_EQ(r.read(r.other, whole, target), 0);
  });
}

TEST(Keys, AreExactInRights) {
  with_guarded_region(FI_REMOTE_READ, [](Rank& r, Target target, size_t length) {
    for (const size_t size : {size_t{8}, length}) expect_denied(r, target, size, FI_WRITE);
  });
  with_guarded_region(FI_REMOTE_WRITE, [](Rank& r, Target target, size_t length) {
    for (const size_t size : {size_t{8}, length}) expect_denied(r, target, size, FI_READ);
  });
  with_guarded_region(FI_SEND | FI_RECV | FI_READ | FI_WRITE,
                      [](Rank& r, Target target, size_t) { expect_denied(r, target, 8); });
}

TEST(Keys, ThatWereNeverGivenOutFail) {
  with_guarded_region(remote_rights, [](Rank& r, Target target, size_t) {
    for (const uint64_t key : {uint64_t{0}, ~uint64_t{0}, ~target.key})
      expect_denied(r, {target.address, key}, 8);
  });
}

TEST(Keys, AreDeadAfterCloseEvenIfTheRangeIsRegisteredAgain) {
  run_ranks(bad_keys, [](Rank& r) {
    Bytes memory(rendezvous_bytes);
    std::optional<Region> region(std::in_place, r.domain, memory);
    const Target closed = r.exchange(region->target)[r.other];
    EXPECT_EQ(r.write(r.other, pattern(memory.size(), 1), closed), 0);
    r.barrier();
    region.reset();
    r.barrier();
    for (const size_t size : {size_t{8}, memory.size()}) expect_denied(r, closed, size);
    r.barrier();
    region.emplace(r.domain, memory);
    const Target fresh = r.exchange(region->target)[r.other];
    expect_denied(r, closed, 8);
    r.barrier();
    EXPECT_TRUE(holds(memory, 1));
    r.barrier();
    EXPECT_EQ(r.write(r.other, pattern(memory.size(), 2), fresh), 0);
    r.barrier();
    EXPECT_TRUE(holds(memory, 2));
  });
}

TEST(Keys, NoByteLandsAfterARegionClosesUnderTraffic) {
  run_ranks(bad_keys, [](Rank& r) {
    const size_t size = scaled(4 * mib, 512 * kib);
    for (int round = 0; round < scaled(10, 2); ++round) {
      Bytes memory = pattern(size, r.rank);
      std::optional<Region> region(std::in_place, r.domain, memory);
      const Target target = r.exchange(region->target)[1];
      if (r.rank == 0) {
        int error = r.write(1, memory, target);
        r.tell(1);
        while (error == 0) error = r.write(1, memory, target);
        EXPECT_EQ(error, FI_EACCES);
      } else {
        r.hear(0);
        r.poll_for(round * 100us);
        region.reset();
        wipe(memory);
      }
      r.barrier();
      ASSERT_TRUE(r.rank == 0 || all_zero(memory));
    }
  });
}

TEST(Keys, ABadOneAmongGoodOnesFailsAloneOrCancelsThoseBehindIt) {
  run_ranks(bad_keys, [](Rank& r) {
    Array<uint64_t> slots(16);
    const Region region(r.domain, bytes_in(slots));
    const Target target = r.exchange(region.target)[1];
    Array<uint64_t> values(16);
    std::array<int, 16> errors{};
    constexpr size_t guilty = 8;
    for (size_t i = 0; r.rank == 0 && i < values.size(); ++i) {
      set_value(values[i], i + 1);
      r.start_write(1, bytes_in(values[i]), target + (i == guilty ? 8 * slots.size() : 8 * i));
    }
    expect_messages_flow(r, r.other);
    for (size_t i = 0; r.rank == 0 && i < values.size(); ++i) errors.at(i) = r.result(&values[i]).err;
    errors = r.exchange(errors)[0];
    for (size_t i = 0; r.rank == 1 && i < slots.size(); ++i) {
      const int error = errors.at(i);
      EXPECT_TRUE(i == guilty ? error == FI_EACCES : error == 0 || (i > guilty && error == FI_ECANCELED))
          << "write " << i << ": " << fi_strerror(error);
      EXPECT_EQ(value_of(slots[i]), error == 0 ? i + 1 : 0) << i;
    }
  });
}

TEST(Keys, LazyCloseRegistersARangeOnceAndRevokeEveryTime) {
  constexpr uint64_t rounds = 10;
  for (const bool lazy : {true, false}) {
    const Job job{.settings = {{"FI_PINION_MR_CLOSE", lazy ? "lazy" : "revoke"}}};
    run_ranks({.job = job, .options = one_sided}, [&](Rank& r) {
      Bytes memory(mib);
      for (uint64_t round = 0; round < rounds; ++round) {
        const Region region(r.domain, memory);
        const Target target = r.exchange(region.target)[1];
        EXPECT_TRUE(r.rank == 1 || r.write(1, pattern(5000, round), target) == 0);
        r.barrier();
        EXPECT_TRUE(r.rank == 0 || holds(std::span(memory).first(5000), round));
      }
      if (r.rank == 0 || !over_verbs()) return;
      EXPECT_EQ(r.home->cache_stats().registrations, lazy ? 1 : rounds);
    });
  }
}

}  // namespace
}  // namespace pinion::test
