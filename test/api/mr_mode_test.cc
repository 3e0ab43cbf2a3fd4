// Regions under every mr_mode: chosen keys, offsets, keys that die, and addresses with no pages behind them.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "api/objects.h"
#include "api/transfers.h"

namespace pinion::test {
namespace {

constexpr uint64_t one_sided_caps = FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
constexpr size_t page = 4096;

Options with_mode(int mode, uint64_t caps = one_sided_caps) {
  return {.caps = caps, .hints = [mode](fi_info& hints) { hints.domain_attr->mr_mode = mode; }};
}

Owned<fid_mr> open_region(fid_domain* domain, const void* address, size_t length, uint64_t key,
                          uint64_t access = remote_rights, Where where = {}) {
  fid_mr* mr = nullptr;
  must(fi_mr_reg(domain, address, length, access, 0, key, 0, &mr, nullptr), where);
  return Owned<fid_mr>(mr);
}

// It lasts as long as the rank.
std::span<uint8_t> map_pages(size_t bytes, void* at = nullptr) {
  const int fixed = at != nullptr ? MAP_FIXED : 0;
  void* start = mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | fixed, -1, 0);
  if (start == MAP_FAILED) abandon("mmap failed");
  return {static_cast<uint8_t*>(start), bytes};
}

int add_one(Rank& r, int peer, Target at, fi_datatype type = FI_UINT8) {
  Bytes one(16);
  Bytes old(16);
  set_value(one[0], 1);
  r.post([&] {
    return fi_fetch_atomic(r.ep, one.data(), 1, nullptr, old.data(), nullptr, peer, at.address, at.key, type,
                           FI_SUM, &old);
  });
  return r.result(&old).err;
}

// Over verbs: all of the bytes move, and the adapter moves them.
void expect_zero_copy(Rank& r, int peer, Target at, size_t length) {
  const Bytes out = pattern(length, 9);
  Bytes in(length);
  const uint64_t before = r.link_stats().zero_copy_bytes;
  EXPECT_EQ(r.write(peer, out, at), 0);
  EXPECT_EQ(r.read(peer, in, at), 0);
  EXPECT_TRUE(holds(in, 9));
  if (over_verbs()) {
    EXPECT_EQ(r.link_stats().zero_copy_bytes - before, 2 * length);
  }
}

TEST(MrModes, AnAnswerKeepsOnlyBitsThatWereOffered) {
  alone([] {
    constexpr int allocated = FI_MR_ALLOCATED;
    for (const int more : {0, FI_MR_VIRT_ADDR, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR | FI_MR_PROV_KEY}) {
      EXPECT_EQ(Domain(with_mode(more | FI_MR_LOCAL | allocated)).info->domain_attr->mr_mode,
                more | allocated);
      EXPECT_EQ(Domain(with_mode(more | FI_MR_LOCAL)).info->domain_attr->mr_mode, 0);
    }
  });
  alone([] { EXPECT_EQ(Domain().info->domain_attr->mr_mode, FI_MR_ALLOCATED); },
        {.settings = {{"FI_PINION_MR_KEYS", "application"}}});
}

TEST(MrModes, AnAnswerAboutAnOpenDomainHasItsMode) {
  alone([] {
    const Domain open(with_mode(0));
    const Domain same({.hints = [&](fi_info& hints) { hints.domain_attr->domain = open.domain.get(); }});
    EXPECT_EQ(same.info->domain_attr->mr_mode, 0);
    EXPECT_NE(Domain().info->domain_attr->domain, open.domain.get());
  });
}

TEST(MrModes, EveryCombinationMovesDataWithoutCopying) {
  run_processes({}, [](Process& process) {
    for (int bits = 0; bits < 8; ++bits) {
      const int mode = bits * FI_MR_VIRT_ADDR;
      static_assert(FI_MR_ALLOCATED == 2 * FI_MR_VIRT_ADDR && FI_MR_PROV_KEY == 4 * FI_MR_VIRT_ADDR);
      SCOPED_TRACE(testing::Message() << "mr_mode " << mode);
      auto home = std::make_shared<Domain>();
      home->info->domain_attr->mr_mode = mode;
      fid_domain* domain = nullptr;
      must(fi_domain(home->fabric.get(), home->info.get(), &domain, nullptr));
      home->domain.reset(domain);
      Endpoint e({}, home);
      const fi_addr_t peer = e.insert(process.exchange(e.name())[1 - process.rank]);
      Bytes window(100'000);
      const auto mr = open_region(domain, window.data(), window.size(), 77);
      EXPECT_EQ(fi_mr_key(mr.get()) == 77, (mode & FI_MR_PROV_KEY) == 0);
      const uint64_t start = (mode & FI_MR_VIRT_ADDR) != 0 ? reinterpret_cast<uintptr_t>(window.data()) : 0;
      const Target at = process.exchange(Target{start, fi_mr_key(mr.get())})[1];
      const Bytes out = pattern(window.size() - 3, bits);
      if (process.rank == 0) {
        Bytes in(out.size());
        EXPECT_EQ(e.write(peer, out, at + 3), 0);
        EXPECT_EQ(e.read(peer, in, at + 3), 0);
        EXPECT_TRUE(holds(in, bits));
        EXPECT_EQ(e.link_stats().copied_bytes, 0);
        if (over_verbs()) {
          EXPECT_EQ(e.link_stats().zero_copy_bytes, 2 * out.size());
        }
        EXPECT_EQ(e.write(peer, out, at + 4), FI_EACCES);
      }
      Process::barrier();
      if (process.rank == 1) {
        EXPECT_TRUE(holds(std::span(window).subspan(3), bits));
      }
      e.drop();
      Process::barrier();
    }
  });
}

TEST(ChosenKeys, AKeyIsUniqueAndGrantsOnlyItsRangeAndRights) {
  run_ranks({.options = with_mode(0)}, [](Rank& r) {
    Bytes window(100'000);
    auto mr = open_region(r.domain, window.data(), window.size(), 0);
    const auto read_only = open_region(r.domain, window.data(), window.size(), UINT64_MAX, FI_REMOTE_READ);
    const auto local = open_region(r.domain, window.data(), 8, 0, FI_SEND);
    fid_mr* second = nullptr;
    EXPECT_EQ(fi_mr_reg(r.domain, window.data(), 8, remote_rights, 0, 0, 0, &second, nullptr), -FI_ENOKEY);
    r.barrier();
    for (const size_t length : {50'000, 8}) {
      if (r.rank == 1) break;
      Bytes bytes(length, 5);
      EXPECT_EQ(r.write(1, bytes, {window.size() - length, 0}), 0);
      EXPECT_EQ(r.read(1, bytes, {window.size() - length, UINT64_MAX}), 0);
      EXPECT_TRUE(same(bytes, Bytes(length, 5)));
      EXPECT_EQ(r.write(1, bytes, {window.size() - length + 1, 0}), FI_EACCES);
      EXPECT_EQ(r.write(1, bytes, {0, UINT64_MAX}), FI_EACCES);
      EXPECT_EQ(r.write(1, bytes, {0, 1}), FI_EACCES);
      EXPECT_EQ(add_one(r, 1, {3, 0}), 0);
    }
    r.barrier();
    if (r.rank == 1) {
      const auto seen = window.on_host();
      EXPECT_EQ((std::vector<int>{seen[0], seen[3], seen[49'999], seen[50'000]}), (std::vector{0, 2, 0, 5}));
    }
  });
}

TEST(ChosenKeys, AKeyThatMovesIsFollowedAndTheOperationsBehindItGoOn) {
  run_ranks({.options = with_mode(FI_MR_ALLOCATED)}, [](Rank& r) {
    constexpr size_t length = 64 * kib;
    constexpr size_t followers = 20;
    std::array<Bytes, 3> homes{Bytes(length), Bytes(length), Bytes(length)};
    auto moving = open_region(r.domain, homes[0].data(), length, 1);
    const auto steady = open_region(r.domain, homes[2].data(), length, 2);
    r.barrier();
    for (const uint64_t key : {1, 2}) {
      if (r.rank == 0) expect_zero_copy(r, 1, {0, key}, length);
    }
    for (const bool reopens : {true, false}) {
      r.barrier();
      moving.reset();
      for (Bytes& home : homes) wipe(home);
      // The old memory is open again, under another key.
      const auto decoy = open_region(r.domain, homes[reopens ? 0 : 1].data(), length, 3);
      if (reopens) moving = open_region(r.domain, homes[1].data(), length, 1);
      r.barrier();
      if (r.rank == 0) {
        Bytes out = pattern(length, 4);
        const Bytes behind = pattern(8 * followers, 5);
        r.start_write(1, std::span(out).subspan(8), {8, 1});
        if (reopens) r.post([&] { return fi_inject_write(r.ep, out.data(), 8, 1, 0, 1); });
        wipe(std::span(out).first(8));
        for (size_t i = 0; i < followers; ++i)
          r.start_write(1, std::span(behind).subspan(8 * i, 8), {8 * i, 2});
        EXPECT_EQ(r.result(&out[8]).err, reopens ? 0 : FI_EACCES);
        r.complete_all(followers);
        r.settle();
      }
      r.barrier();
      if (r.rank == 0) continue;
      EXPECT_TRUE(all_zero(homes[0]));
      EXPECT_TRUE(reopens ? holds(homes[1], 4) : all_zero(homes[1]));
      EXPECT_TRUE(holds(std::span(homes[2]).first(8 * followers), 5));
    }
    r.barrier();
  });
}

TEST(ChosenKeys, CountersAndCqDataSeeEachAccessOnce) {
  Options options = with_mode(0, one_sided_caps | FI_RMA_EVENT);
  options.counters = FI_REMOTE_WRITE;
  run_ranks({.options = options}, [](Rank& r) {
    Bytes window(100'000);
    const auto mr = open_region(r.domain, window.data(), window.size(), 1);
    r.barrier();
    for (const size_t length : {8, 50'000, 8}) {
      if (r.rank == 0) {
        r.post([&] { return fi_writedata(r.ep, window.data(), length, nullptr, length, 1, 16, 1, &window); });
        r.complete(&window);
      } else {
        const Completion entry = r.next();
        EXPECT_EQ(entry.data, length);
        EXPECT_EQ(entry.buf, &window[16]);
      }
    }
    r.barrier();
    EXPECT_EQ(fi_cntr_read(r.counter(FI_REMOTE_WRITE)), r.rank == 1 ? 3 : 0);
  });
}

TEST(Unallocated, ARegionFollowsPagesThatAreReplaced) {
  run_ranks({.options = with_mode(0)}, [](Rank& r) {
    using Pages = std::span<uint8_t>;
    const std::array<void (*)(Pages), 3> ways{
        [](Pages pages) { map_pages(pages.size(), pages.data()); },
        [](Pages pages) { must(madvise(pages.data(), pages.size(), MADV_DONTNEED)); },
        [](Pages pages) {
          must(munmap(pages.data(), pages.size()));
          map_pages(pages.size(), pages.data());
        }};
    uint64_t key = 0;
    for (const auto replace : ways) {
      const Pages window = map_pages(20 * page);
      const auto mr = open_region(r.domain, window.data(), 16 * page, ++key);
      replace(window.last(4 * page));  // not the region's own
      r.barrier();
      if (r.rank == 0) expect_zero_copy(r, 1, {0, key}, 16 * page);
      r.barrier();
      replace(window.subspan(page, page));
      fill(window, key);
      r.barrier(Progress::no);
      Bytes bytes(16 * page);
      if (r.rank == 0) {
        EXPECT_EQ(r.read(1, bytes, {0, key}), 0);
        EXPECT_TRUE(holds(bytes, key));
        EXPECT_EQ(r.write(1, pattern(bytes.size(), 8), {0, key}), 0);
      }
      r.barrier();
      EXPECT_TRUE(holds(window.first(bytes.size()), r.rank == 1 ? 8 : key));
    }
  });
}

// The peer is the next rank, which may be this one.
void expect_bad_addresses_fail(Rank& r, bool whole_space) {
  constexpr size_t part = 32 * page;
  const std::span<uint8_t> memory = map_pages(4 * part);
  const auto mr = whole_space ? open_region(r.domain, nullptr, SIZE_MAX, 1)
                              : open_region(r.domain, memory.data(), memory.size(), 1);
  must(mprotect(&memory[2 * part], part, PROT_READ));
  must(mprotect(&memory[3 * part], part, PROT_NONE));
  // Each access meets a closed page first, since somebody else's mapping may fill the hole.
  must(mprotect(&memory[part], part, PROT_NONE));
  must(munmap(&memory[part + page], page));
  const Target at =
      r.exchange(Target{whole_space ? reinterpret_cast<uintptr_t>(memory.data()) : 0, 1})[r.other];
  for (const size_t length : {size_t{8}, size_t{12'000}, part}) {
    if (r.rank != 0) break;
    SCOPED_TRACE(length);
    Bytes bytes = pattern(length, 3);
    std::vector<Target> bad{at + part, at + (part - 4)};
    if (whole_space) bad.insert(bad.end(), {{0, 1}, at + 3 * part, {uint64_t{1} << 62, 1}, {~length, 1}});
    for (const Target& place : bad) {
      Bytes room(length);
      EXPECT_EQ(r.write(r.other, bytes, place), FI_EACCES);
      EXPECT_EQ(r.read(r.other, room, place), FI_EACCES);
    }
    EXPECT_EQ(r.write(r.other, bytes, at + 2 * part), FI_EACCES);
    EXPECT_EQ(add_one(r, r.other, at + 2 * part), FI_EACCES);
    EXPECT_EQ(add_one(r, r.other, at + part + 1, FI_UINT64), FI_EACCES);
    EXPECT_EQ(add_one(r, r.other, at + 1, FI_UINT64), 0);
    EXPECT_EQ(r.write(r.other, bytes, at), 0);
    EXPECT_EQ(r.read(r.other, bytes, at + 2 * part), 0);
    EXPECT_TRUE(all_zero(bytes));
    EXPECT_EQ(r.read(r.other, bytes, at), 0);
    EXPECT_TRUE(holds(bytes, 3));
  }
  r.barrier();
}

TEST(Unallocated, ABadAddressGivesAnError) {
  for (const int ranks : {2, 1}) {
    run_ranks({.job = {.ranks = ranks}, .options = with_mode(0)}, [](Rank& r) {
      expect_bad_addresses_fail(r, true);
      expect_bad_addresses_fail(r, false);
    });
  }
}

TEST(Unallocated, AnAccessMayRaceWithChangesToItsPages) {
  run_ranks({.options = with_mode(0)}, [](Rank& r) {
    const std::span<uint8_t> memory = map_pages(16 * page);
    const auto mr = open_region(r.domain, nullptr, SIZE_MAX, 1);
    const Target at = r.exchange(Target{reinterpret_cast<uintptr_t>(memory.data()), 1})[1];
    if (r.rank == 1) {
      // Not munmap, whose hole could be filled with somebody else's memory.
      const std::jthread changer([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          std::ignore =
              mmap(memory.data(), memory.size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
          std::this_thread::yield();
          map_pages(memory.size(), memory.data());
          std::this_thread::yield();
        }
      });
      return r.barrier();
    }
    Bytes bytes(memory.size());
    for (int round = 0; round < scaled(100, 10); ++round) {
      const auto part = std::span(bytes).first(round % 2 == 0 ? 8000 : bytes.size());
      for (const int error : {r.write(1, part, at), r.read(1, part, at), add_one(r, 1, at)})
        ASSERT_TRUE(error == 0 || error == FI_EACCES) << fi_strerror(error);
    }
    r.barrier();
  });
}

TEST(Unallocated, TheProgramsOwnFaultsAreStillItsOwn) {
  for (const bool has_handler : {false, true}) {
    alone([has_handler] {
      std::ignore = std::signal(SIGSEGV, has_handler ? +[](int) { _exit(7); } : SIG_DFL);
      const Domain home(with_mode(0));
      const auto mr = open_region(home.domain.get(), nullptr, SIZE_MAX, 1);
      const std::span<uint8_t> closed = map_pages(page);
      must(mprotect(closed.data(), page, PROT_NONE));
      const pid_t child = fork();
      if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0);
        _exit(*static_cast<volatile uint8_t*>(closed.data()));
      }
      int status = 0;
      ASSERT_EQ(waitpid(child, &status, 0), child);
      EXPECT_EQ(has_handler ? WEXITSTATUS(status) : WTERMSIG(status), has_handler ? 7 : SIGSEGV);
    });
  }
}

}  // namespace
}  // namespace pinion::test
