// Two packet queues that take turns, and reads that are plain copies.
#include "link/self/self_link.h"

#include <rdma/fi_errno.h>

#include <algorithm>
#include <array>
#include <boost/container/static_vector.hpp>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/os/fault_guard.h"

namespace pinion {
namespace {

constexpr ChannelLimits self_limits{.packet_bytes = 8192 + 64,
                                    .eager_bytes = 8192,
                                    .segment_bytes = 8192,
                                    .rendezvous_bytes = 16384,
                                    .commit_reaches_peer = true,
                                    .shares_gpus = true,
                                    .wakes_sleepers = false,
                                    .features = offered_features};
constexpr size_t max_exposures = 16384;

// Packets, each behind a word that holds its size.
struct Batch {
  static size_t words_for(size_t bytes) noexcept { return 1 + ((bytes + 7) / 8); }

  size_t used = 0;
  std::array<uint64_t, 8192> words;
};

class SelfChannel final : public Channel {
 public:
  // Written out, so that the batches stay untouched until they are used.
  SelfChannel(const Address& peer, LinkListener& listener) noexcept
      : Channel(LinkKind::self, peer), listener_(listener) {
    limits = self_limits;
  }

  std::byte* reserve(size_t bytes) noexcept override {
    if (!is_open() || bytes > limits.packet_bytes) return nullptr;
    if (filling_->used + Batch::words_for(bytes) > filling_->words.size()) return nullptr;
    return reinterpret_cast<std::byte*>(filling_->words.data() + filling_->used + 1);
  }

  void commit(size_t bytes, CommitOptions options) noexcept override {
    filling_->words[filling_->used] = bytes;
    filling_->used += Batch::words_for(bytes);
    if (options.confirm) ++unconfirmed_;
  }

  bool expose(const void* address, size_t length, bool speculative, const Pin* /*hint*/,
              Exposure& exposure) noexcept override {
    if (!is_open() || exposed_.size() >= (speculative ? max_exposures / 2 : max_exposures)) return false;
    const std::span range(static_cast<const std::byte*>(address), length);
    if (!try_allocating([&] { exposed_.emplace(++last_key_, range); })) return false;
    exposure = {.length = length, .key = last_key_, .handle = last_key_};
    return true;
  }

  void withdraw(const Exposure& exposure) noexcept override { exposed_.erase(exposure.handle); }

  ssize_t read(void* into, size_t length, RemoteBuffer from, const Pin* /*hint*/,
               uint64_t token) noexcept override {
    if (!is_open() || results_.size() == results_.capacity()) return -FI_EAGAIN;
    const std::byte* source = find_exposed(from, length);
    const bool copied =
        source != nullptr && (length == 0 || FaultGuard::run([=] { std::memmove(into, source, length); }));
    results_.push_back({token, copied ? 0 : FI_EACCES});
    return static_cast<ssize_t>(length);
  }

  [[nodiscard]] bool is_exposed(RemoteBuffer from, size_t length) const noexcept override {
    return find_exposed(from, length) != nullptr;
  }

  void cancel_read(uint64_t token) noexcept override {
    const auto cancelled = std::ranges::remove(results_, token, &Result::token);
    results_.erase(cancelled.begin(), cancelled.end());
  }

  void close() noexcept override { closing_ = true; }

  [[nodiscard]] bool is_closing() const noexcept { return closing_; }
  [[nodiscard]] bool has_work() const noexcept {
    return !is_open() || filling_->used != 0 || unconfirmed_ != 0 || !results_.empty();
  }

  void report() noexcept {
    if (!std::exchange(opened_, true) && !closing_) listener_.on_opened(*this);
    deliver_packets();
    if (unconfirmed_ != 0 && !closing_) listener_.on_confirmed(*this, std::exchange(unconfirmed_, 0));
    for (size_t due = results_.size(); due > 0 && !results_.empty() && !closing_; --due) {
      const Result result = results_.front();
      results_.erase(results_.begin());
      listener_.on_transfer(*this, result.token, result.error);
    }
  }

 private:
  struct Result {
    uint64_t token;
    int error;
  };

  [[nodiscard]] bool is_open() const noexcept { return opened_ && !closing_; }

  // What the listener sends meanwhile goes into the other batch.
  void deliver_packets() noexcept {
    std::swap(filling_, emptying_);
    for (size_t at = 0; at < emptying_->used && !closing_; at += Batch::words_for(emptying_->words[at])) {
      const auto* packet = reinterpret_cast<const std::byte*>(emptying_->words.data() + at + 1);
      listener_.on_packet(*this, packet, emptying_->words[at]);
    }
    emptying_->used = 0;
  }

  [[nodiscard]] const std::byte* find_exposed(RemoteBuffer from, size_t length) const noexcept {
    const auto found = exposed_.find(from.key);
    if (found == exposed_.end()) return nullptr;
    const std::span<const std::byte> range = found->second;
    const uint64_t offset = from.address - reinterpret_cast<uintptr_t>(range.data());
    return offset <= range.size() && length <= range.size() - offset ? range.data() + offset : nullptr;
  }

  LinkListener& listener_;
  bool opened_ = false;
  bool closing_ = false;
  uint32_t unconfirmed_ = 0;
  uint64_t last_key_ = 0;
  std::unordered_map<uint64_t, std::span<const std::byte>> exposed_;
  boost::container::static_vector<Result, 16> results_;
  Batch* filling_ = &first_;
  Batch* emptying_ = &second_;
  Batch first_, second_;
};

class SelfLink final : public Link {
 public:
  explicit SelfLink(const Address& name) noexcept : identity_(name.identity()) {}

  [[nodiscard]] LinkKind kind() const noexcept override { return LinkKind::self; }
  [[nodiscard]] bool accepts_connections() const noexcept override { return false; }
  void set_context(uint16_t context) noexcept override { context_ = context; }
  void start(LinkListener& listener, TrafficStats& /*stats*/) override { listener_ = &listener; }

  Channel* connect(const Address& address) override {
    if (channel_ || address.identity() != identity_) return nullptr;
    channel_ = std::make_unique<SelfChannel>(address, *listener_);
    channel_->peer_context = context_;
    return channel_.get();
  }

  bool poll() noexcept override {
    if (!has_work()) return false;
    channel_->report();
    if (channel_->is_closing()) {
      const auto closed = std::move(channel_);
      listener_->on_closed(*closed, 0, "closed by this side");
    }
    return true;
  }

  bool prepare_sleep() noexcept override { return !has_work(); }

 private:
  [[nodiscard]] bool has_work() const noexcept { return channel_ && channel_->has_work(); }

  std::unique_ptr<SelfChannel> channel_;
  LinkListener* listener_ = nullptr;
  const Address identity_;
  uint16_t context_ = 0;
};

}  // namespace

std::unique_ptr<Link> open_self_link(const Address& name) { return std::make_unique<SelfLink>(name); }

}  // namespace pinion
