#include "links/checked_stream.h"

#include <algorithm>

#include "api/transfers.h"

namespace pinion::test {
namespace {

constexpr std::array<size_t, 7> message_sizes{8, 40, 1000, 5000, 20'000, 16, 300'000};
// A shorter write whose fate is unknown may fail, and is not repeated.
constexpr std::array<size_t, 3> write_sizes{65, 4000, 100'000};
constexpr size_t longest_message = 300'000;
constexpr size_t offsets = 4093;
constexpr uint64_t one = 1;

void require(const testing::AssertionResult& result, const char* what, uint64_t number) {
  if (!result) abandon(what + (" " + std::to_string(number)) + ": " + result.message());
}

testing::AssertionResult equal(uint64_t actual, uint64_t expected) {
  return testing::AssertionResult(actual == expected) << actual << " instead of " << expected;
}

}  // namespace

CheckedStream::CheckedStream(Endpoint& endpoint, int peer_rank)
    : endpoint_(endpoint),
      peer_rank_(peer_rank),
      source_(pattern(longest_message + offsets, 1)),
      window_(std::make_unique<Window>()),
      region_(endpoint.domain, window_.get(), sizeof(Window)) {
  Process::tell(peer_rank, endpoint.name());
  Process::tell(peer_rank, region_.target);
  peer_ = endpoint.insert(Process::hear<Name>(peer_rank));
  target_ = Process::hear<Target>(peer_rank);
  for (Slot& slot : receives_) slot.buffer = Bytes(longest_message);
  read_.buffer = Bytes(window_->bytes.size());
  fetch_.buffer = Bytes(sizeof(uint64_t));
}

std::span<const uint8_t> CheckedStream::message(uint64_t number) const {
  return std::span(source_).subspan(number % offsets, message_sizes[number % message_sizes.size()]);
}

std::span<const uint8_t> CheckedStream::written(uint64_t number) const {
  return std::span(source_).subspan(number % offsets, write_sizes[number % write_sizes.size()]);
}

template <class Call>
bool CheckedStream::start(Slot& slot, uint64_t& started, Call call) {
  if (slot.busy) return false;
  const ssize_t result = call(started);
  if (result == -FI_EAGAIN) return false;
  must(result);
  slot.busy = true;
  slot.number = started++;
  return true;
}

void CheckedStream::start_transmits() {
  fid_ep* ep = endpoint_.ep;
  for (Slot& slot : sends_) {
    start(slot, started_.sends, [&](uint64_t number) {
      return fi_tsend(ep, message(number).data(), message(number).size(), nullptr, peer_, number, &slot);
    });
  }
  start(fetch_, started_.fetches, [&](uint64_t) {
    return fi_fetch_atomic(ep, &one, 1, nullptr, fetch_.buffer.data(), nullptr, peer_,
                           target_.address + offsetof(Window, fetched), target_.key, FI_UINT64, FI_SUM,
                           &fetch_);
  });
  start(add_, started_.adds, [&](uint64_t) {
    return fi_atomic(ep, &one, 1, nullptr, peer_, target_.address + offsetof(Window, added), target_.key,
                     FI_UINT64, FI_SUM, &add_);
  });
  // Each write is read back before the next begins.
  const uint64_t address = target_.address + offsetof(Window, bytes);
  if (done_.writes == done_.reads) {
    start(write_, started_.writes, [&](uint64_t number) {
      const iovec local{const_cast<uint8_t*>(written(number).data()), written(number).size()};
      const fi_rma_iov remote{address, local.iov_len, target_.key};
      const fi_msg_rma write{&local, nullptr, 1, peer_, &remote, 1, &write_, 0};
      return fi_writemsg(ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    });
  } else {
    start(read_, started_.reads, [&](uint64_t number) {
      return fi_read(ep, read_.buffer.data(), written(number).size(), nullptr, peer_, address, target_.key,
                     &read_);
    });
  }
}

// They take any tag, so only the order of the messages decides which each gets.
void CheckedStream::start_receives() {
  for (Slot& slot : receives_) {
    start(slot, started_.receives, [&](uint64_t) {
      return fi_trecv(endpoint_.ep, slot.buffer.data(), slot.buffer.size(), nullptr, peer_, 0, UINT64_MAX,
                      &slot);
    });
  }
}

void CheckedStream::check(Slot& slot, const Completion& completion) {
  if (completion.err != 0) abandon("an operation failed: " + completion.text);
  if (!std::exchange(slot.busy, false)) abandon("an operation completed twice");
  if (&slot == &fetch_) {
    uint64_t earlier = 0;
    std::memcpy(&earlier, slot.buffer.data(), sizeof earlier);
    require(equal(earlier, done_.fetches++), "the result of atomic", slot.number);
  } else if (&slot == &add_) {
    ++done_.adds;
  } else if (&slot == &write_) {
    ++done_.writes;
  } else if (&slot == &read_) {
    const std::span<const uint8_t> expected = written(done_.reads++);
    require(same(std::span(slot.buffer).first(expected.size()), expected), "write", slot.number);
  } else if ((completion.flags & FI_RECV) != 0) {
    require(equal(completion.tag, slot.number), "the tag of message", slot.number);
    require(same(std::span(slot.buffer).first(completion.len), message(slot.number)), "message", slot.number);
    ++done_.receives;
  } else {
    ++done_.sends;
  }
}

void CheckedStream::take_completions() {
  endpoint_.poll();
  if (endpoint_.completions.empty()) relax();
  for (const Completion& completion : std::exchange(endpoint_.completions, {}))
    check(*static_cast<Slot*>(completion.op_context), completion);
}

void CheckedStream::step() {
  start_receives();
  start_transmits();
  take_completions();
}

void CheckedStream::finish() {
  Process::tell(peer_rank_, started_);
  const auto theirs = Process::hear<Counts>(peer_rank_);
  while (done_.receives < theirs.sends || std::ranges::any_of(sends_, &Slot::busy) || fetch_.busy ||
         add_.busy || write_.busy || read_.busy || window_->added < theirs.adds) {
    start_receives();
    take_completions();
    std::atomic_thread_fence(std::memory_order_acquire);
  }
  start_receives();
  Process::tell(peer_rank_);
  Process::hear(peer_rank_);
  endpoint_.poll_for(quiet_time());
  EXPECT_EQ(window_->fetched, theirs.fetches);
  EXPECT_EQ(window_->added, theirs.adds);
  // A message that came twice would have filled one of these.
  for (Slot& slot : receives_) {
    must(fi_cancel(&endpoint_.ep->fid, &slot));
    EXPECT_EQ(endpoint_.result(&slot).err, FI_ECANCELED);
  }
  EXPECT_EQ(endpoint_.stats().failed_peers, 0U);
  Process::tell(peer_rank_);
  Process::hear(peer_rank_);
}

}  // namespace pinion::test
