// The trials of right and wrong.
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <array>
#include <cstring>

#include "tools/check/trials.h"
#include "tools/files.h"
#include "tools/text.h"

namespace pinion::check {
namespace {

// For each way that a message travels: eager, in segments and by rendezvous. The odd ones catch lost tails.
constexpr auto message_sizes = std::to_array<size_t>({1, 8, 1001, 12291, 65541, 524295});
constexpr auto rma_sizes = std::to_array<size_t>({8, 4097, 131075});
// Large enough to go by registration, and not by copying.
constexpr size_t registered_bytes = size_t{128} << 10;

// No two words of any two patterns are alike, so bytes in the wrong place or from an earlier transfer show.
uint64_t pattern_word(uint64_t seed, size_t offset) {
  return ((seed << 32) + offset + 1) * 0x9e37'79b9'7f4a'7c15;
}

void fill(Bytes buffer, uint64_t seed) {
  for (size_t offset = 0; offset < buffer.size(); offset += sizeof(uint64_t)) {
    const uint64_t word = pattern_word(seed, offset);
    std::memcpy(buffer.data() + offset, &word, std::min(sizeof word, buffer.size() - offset));
  }
}

bool holds(Bytes buffer, uint64_t seed) {
  std::vector<std::byte> expected(buffer.size());
  fill(expected, seed);
  return std::memcmp(buffer.data(), expected.data(), buffer.size()) == 0;
}

void expect_pattern(Bytes buffer, uint64_t seed, const char* operation) {
  if (!holds(buffer, seed))
    throw Failure(Fault::damaged,
                  fmt::format("{} of {} arrived damaged", operation, bytes_text(buffer.size())));
}

// The pattern that a side makes in a step.
uint64_t seed_of(bool first, size_t step) { return 2 * step + (first ? 1 : 0); }

struct Replacement {
  const char* name;
  bool (*apply)(void* pages, size_t bytes);
};

bool map_over(void* pages, size_t bytes) {
  return mmap(pages, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == pages;
}

// No other thread maps memory meanwhile, since the endpoint is idle.
constexpr std::array replacements{
    Replacement{"munmap", [](void* pages,
                             size_t bytes) { return munmap(pages, bytes) == 0 && map_over(pages, bytes); }},
    Replacement{"a raw munmap system call",
                [](void* pages, size_t bytes) {
                  return syscall(SYS_munmap, pages, bytes) == 0 && map_over(pages, bytes);
                }},
    Replacement{"mmap with MAP_FIXED", map_over},
    Replacement{"madvise",
                [](void* pages, size_t bytes) { return madvise(pages, bytes, MADV_DONTNEED) == 0; }},
    Replacement{"mremap", [](void* pages, size_t bytes) {
                  return mremap(allocate_pages(bytes).data(), bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED,
                                pages) == pages;
                }}};

bool comes_back(PairEndpoint& endpoint, Bytes out, Bytes in, uint64_t seed) {
  fill(out, seed);
  endpoint.receive(in);
  endpoint.send(out);
  endpoint.wait();
  return holds(in, seed);
}

// Each way gets buffers of its own, since the cache gives up on those that are replaced again and again.
void replace_pages(PairEndpoint& endpoint) {
  uint64_t seed = 0;
  for (const Replacement& way : replacements) {
    const Bytes out = allocate_pages(registered_bytes), in = allocate_pages(registered_bytes);
    if (!comes_back(endpoint, out, in, ++seed)) throw Failure(Fault::damaged, "a message came back damaged");
    for (const Bytes buffer : {out, in}) {
      if (!way.apply(buffer.data(), buffer.size())) cannot(std::string("replace pages by ") + way.name);
    }
    if (!comes_back(endpoint, out, in, ++seed))
      throw Failure(Fault::stale, fmt::format("after {}, a transfer used the buffer's old pages", way.name));
  }
}

// Its own buffer stays as it is, so whatever is stale is the other side's.
void echo(PairEndpoint& endpoint) {
  const Bytes buffer = allocate_pages(registered_bytes);
  for (size_t count = 0; count < 2 * replacements.size(); ++count) {
    endpoint.receive(buffer);
    endpoint.wait();
    endpoint.send(buffer);
    endpoint.wait();
  }
}

}  // namespace

void try_messages(PairEndpoint& endpoint) {
  const Bytes out = allocate_pages(message_sizes.back() + 1), in = allocate_pages(message_sizes.back() + 4);
  for (const size_t size : message_sizes) {
    fill(out.subspan(1, size), seed_of(endpoint.is_first(), size));
    endpoint.receive(in.subspan(3, size));
    endpoint.send(out.subspan(1, size));
    endpoint.wait();
    expect_pattern(in.subspan(3, size), seed_of(!endpoint.is_first(), size), "a message");
    if (in[2] != std::byte{} || in[3 + size] != std::byte{})
      throw Failure(Fault::damaged, "a message wrote outside its buffer");
  }
}

void try_rma(PairEndpoint& endpoint) {
  const bool first = endpoint.is_first();
  const RegionPair regions = endpoint.share(rma_sizes.back());
  const Bytes local = allocate_pages(rma_sizes.back());
  for (const size_t size : rma_sizes) {
    fill(local.first(size), seed_of(first, size));
    endpoint.write(local.first(size), regions);
    endpoint.wait();
    endpoint.meet();
    expect_pattern(regions.own.first(size), seed_of(!first, size), "an RMA write");
    fill(regions.own.first(size), seed_of(first, size + 1));
    endpoint.meet();
    endpoint.read(local.first(size), regions);
    endpoint.wait();
    expect_pattern(local.first(size), seed_of(!first, size + 1), "an RMA read");
    endpoint.meet();
  }
}

void try_atomics(PairEndpoint& endpoint) {
  const RegionPair regions = endpoint.share(sizeof(uint64_t));
  auto* words = reinterpret_cast<uint64_t*>(allocate_pages(3 * sizeof(uint64_t)).data());
  uint64_t value = 0;
  const auto expect = [&value](uint64_t found, const char* what) {
    if (found != value)
      throw Failure(Fault::damaged, fmt::format("{} gave {:#x}, not {:#x}", what, found, value));
  };
  for (size_t step = 0; step < 8; ++step) {
    words[0] = pattern_word(0, step);
    endpoint.fetch_add(words, regions);
    endpoint.wait();
    expect(words[2], "an atomic addition");
    value += words[0];
  }
  for (const bool equal : {false, true}) {
    words[0] = ~value;
    words[1] = equal ? value : value + 1;
    endpoint.compare_swap(words, regions);
    endpoint.wait();
    expect(words[2], "a compare-and-swap");
    if (equal) value = words[0];
  }
  endpoint.meet();
  expect(*reinterpret_cast<const uint64_t*>(regions.own.data()), "a series of atomics");
}

void try_replaced_pages(PairEndpoint& endpoint) {
  for (const bool first : {true, false}) {
    first == endpoint.is_first() ? replace_pages(endpoint) : echo(endpoint);
    endpoint.meet();
  }
}

void try_closed_key(PairEndpoint& endpoint, bool as_target) {
  RegionPair regions = endpoint.share(registered_bytes);
  const Bytes local = allocate_pages(registered_bytes);
  if (!as_target) {
    fill(local, 1);
    endpoint.write(local, regions);
    endpoint.wait();
  }
  endpoint.meet();
  regions.registration.reset();
  endpoint.meet();
  bool refused = true;
  if (!as_target) {
    fill(local, 2);
    endpoint.write(local, regions);
    refused = endpoint.wait_for_refusal();
  }
  refused = endpoint.exchange(refused ? "refused" : "accepted") == "refused";
  if (as_target && (!refused || !holds(regions.own, 1)))
    throw Failure(Fault::live_key, "a peer wrote to a region after it was closed");
  endpoint.meet();
}

}  // namespace pinion::check
