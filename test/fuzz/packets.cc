// The engine, used in good faith by its application, against a peer that sends anything. Buffers are freed
// as their operations complete, so the sanitizer sees any late or stray access.
#include <fuzzer/FuzzedDataProvider.h>

#include <list>

#include "base/os/system.h"
#include "engine/engine.h"
#include "engine/wire/wire.h"
#include "memory/budget/loan_ceiling.h"
#include "memory/mappings.h"
#include "observe/log.h"
#include "test/fuzz/scripted_link.h"

namespace pinion {
namespace {
uint64_t clock_ns = 0;
}  // namespace

uint64_t now_ns() noexcept { return clock_ns; }
uint64_t precise_now_ns() noexcept { return clock_ns; }
void pause_briefly() noexcept { clock_ns += 100 * millisecond_ns; }
uint64_t random_u64() noexcept { return 1; }
std::string host_name() { return "fuzzer"; }
const char* error_text(int /*code*/) noexcept { return "an error"; }
size_t loan_ceiling_bytes(size_t /*loaned*/) noexcept { return 0; }
bool is_usable(Range /*pages*/, bool /*for_writing*/) noexcept { return true; }
void release(Registration& /*registration*/) noexcept { fuzz::check(false, "nothing is pinned here"); }

namespace fuzz {
namespace {

using wire::Kind;

constexpr size_t budget_bytes = 64 << 10, region_bytes = 9000;
constexpr std::array<size_t, 12> lengths{0, 1, 8, 16, 1000, 1024, 1025, 2048, 4096, 4097, 8192, region_bytes};
constexpr Address own_name{.ip = {198, 18, 0, 1}, .port = 1, .family = AF_INET};
constexpr Address stranger{.ip = {198, 18, 0, 2}, .port = 1, .family = AF_INET};
constexpr Address bystander{.ip = {198, 18, 0, 3}, .port = 1, .family = AF_INET};

constexpr LogSink quiet_sink{[](LogLevel level) noexcept { return level == LogLevel::warn; },
                             [](LogLevel /*level*/, const LogSite& /*site*/, const char* line) noexcept {
                               check(std::strstr(line, "internal error") == nullptr, line);
                             }};

// The words that follow the prefix: a request's name, a length, an address, a key, an outcome, an atomic's
// two words, a key's bits, or anything. A payload may follow a plus.
const char* layout_of(Kind kind) {
  switch (kind) {
    case Kind::eager:
      return "oo+";
    case Kind::first_segment:
      return "ool+";
    case Kind::segment:
    case Kind::notice:
      return "+";
    case Kind::announce:
      return "oonl??l";
    case Kind::pull:
      return "nnll";
    case Kind::offer:
    case Kind::share:
      return "nnl??l";
    case Kind::release:
      return "nl";
    case Kind::data:
      return "nnl+";
    case Kind::done:
    case Kind::abort:
    case Kind::write_reply:
      return "no";
    case Kind::atomic_reply:
      return "no+";
    case Kind::write:
      return "nako+";
    case Kind::write_announce:
      return "akonl??l";
    case Kind::read:
    case Kind::accessed:
      return "nakl";
    case Kind::atomic:
      return "nakoxy+";
    case Kind::credit_request:
    case Kind::credit_returned:
    case Kind::goodbye:
      return "l";
    case Kind::matched:
    case Kind::recall:
      return "n";
    case Kind::key_query:
      return "k";
    case Kind::key_answer:
      return "oolob";
    default:
      return "";
  }
}

class Script {
 public:
  Script(const uint8_t* data, size_t size) : input_(data, size), regions_({.offsets = input_.ConsumeBool()}) {
    clock_ns = 0;
    LinkSet links{.name = own_name};
    auto link = std::make_unique<ScriptedLink>(input_.ConsumeBool() ? LinkKind::local : LinkKind::verbs);
    link_ = link.get();
    links.links.push_back(std::move(link));
    addresses_.insert(stranger);
    addresses_.insert(bystander);
    engine_ = std::make_unique<Engine>(
        std::move(links), Settings{.unexpected_max_bytes = budget_bytes, .unexpected_strict = true},
        addresses_, regions_, Bindings{.transmit_queue = &queue_, .receive_queue = &queue_});
    engine_->require_orders(input_.ConsumeBool() ? costly_orders : 0);
    toggle_region();
  }

  void run() {
    constexpr std::array steps{&Script::packet,     &Script::packet,         &Script::packet,
                               &Script::send,       &Script::receive,        &Script::transfer,
                               &Script::atomic,     &Script::cancel,         &Script::end_transfer,
                               &Script::confirm,    &Script::change_mood,    &Script::wait,
                               &Script::disconnect, &Script::toggle_address, &Script::toggle_region};
    while (input_.remaining_bytes() != 0) {
      (this->*input_.PickValueInArray(steps))();
      reap();
      for (const auto& [address, channel] : link_->channels) channel->touch_lent_memory();
      const TrafficStats& traffic = engine_->stats().traffic[static_cast<size_t>(link_->kind())];
      check(engine_->stats().unexpected_bytes.get() <=
                budget_bytes + traffic.connections.get() * wire::credit_floor,
            "unexpected messages stay within the budget");
    }
    finish();
  }

 private:
  struct Posted {
    std::vector<std::byte> buffer;
    iovec piece;
    bool is_multiple = false;
  };

  size_t any_length() {
    return input_.ConsumeBool() ? input_.PickValueInArray(lengths) : input_.ConsumeIntegral<uint16_t>();
  }
  uint64_t any_of(uint64_t flags) {
    uint64_t chosen = 0;
    for (auto bits = input_.ConsumeIntegral<uint8_t>(); flags != 0; flags &= flags - 1, bits >>= 1) {
      if ((bits & 1) != 0) chosen |= flags & -flags;
    }
    return chosen;
  }

  uint64_t any_word(char role, const ScriptedChannel& channel) {
    const auto choice = input_.ConsumeIntegral<uint8_t>();
    if (choice == 0xff) return input_.ConsumeIntegral<uint64_t>();
    if (choice == 0xfe) return -any_length();
    switch (role) {
      case 'n':
        return choice % 8U < channel.names.size() && choice < 128 ? channel.names[choice % 8] : choice % 4;
      case 'l':
        return any_length();
      case 'a':
        return region_address_ + (choice < 128 ? 0 : any_length());
      case 'k':
        return region_key_;
      case 'b':
        return uint64_t{choice % 16U} << 32;
      case 'x':
        return any_length() | (choice < 128 ? 0 : any_length()) << 32;
      case 'y':
        return any_length() | uint64_t{choice % 16U} << 32 |
               input_.ConsumeIntegralInRange<uint64_t>(0, 20) << 48;
      default:
        return choice % 4;
    }
  }

  void in_poll(std::function<void()> event) {
    link_->at_next_poll = std::move(event);
    engine_->progress();
  }

  // Whatever came before, the stranger is connected while `event` runs.
  void on_channel(const std::function<void(ScriptedChannel&)>& event, const Address& peer = stranger) {
    in_poll([&] {
      if (link_->channels.contains(peer) && link_->channel_to(peer).is_closing) link_->end(peer, 0);
      ScriptedChannel& channel = link_->channel_to(peer);
      if (!std::exchange(channel.is_open, true)) link_->listener->on_opened(channel);
      if (!channel.is_closing) event(channel);
    });
  }

  void packet() {
    on_channel([this](ScriptedChannel& channel) {
      wire::Prefix prefix{static_cast<Kind>(input_.ConsumeIntegralInRange<uint8_t>(0, 35)),
                          input_.ConsumeIntegral<uint8_t>()};
      const auto oddity = input_.ConsumeIntegral<uint8_t>();
      if (oddity % 8 == 1) prefix.acks = input_.ConsumeIntegralInRange<uint16_t>(0, 3);
      if (oddity % 8 == 2) prefix.credit = input_.ConsumeIntegral<uint32_t>();
      std::vector<uint64_t> words{std::bit_cast<uint64_t>(prefix)};
      size_t bytes = 0;
      for (const char* role = layout_of(prefix.kind); *role != '\0'; ++role) {
        if (*role == '+') {
          bytes = any_length();
        } else {
          words.push_back(any_word(*role, channel));
        }
      }
      bytes = std::min<size_t>(oddity == 0xff ? any_length() : bytes + 8 * words.size(),
                               channel.limits.packet_bytes);
      std::vector<std::byte> packet(bytes, std::byte{1});
      std::copy_n(std::as_bytes(std::span(words)).begin(), std::min(bytes, 8 * words.size()), packet.begin());
      link_->listener->on_packet(channel, packet.data(), packet.size());
    });
  }

  void end_transfer() {
    on_channel([this](ScriptedChannel& channel) {
      if (channel.transfers.empty()) return;
      const uint64_t token = channel.transfers.front().token;
      channel.transfers.pop_front();
      link_->listener->on_transfer(channel, token, input_.PickValueInArray({0, 0, FI_EACCES, FI_EIO}));
    });
  }

  void confirm() {
    on_channel([this](ScriptedChannel& channel) {
      if (channel.unconfirmed != 0)
        link_->listener->on_confirmed(channel, std::exchange(channel.unconfirmed, 0));
    });
  }

  void disconnect() {
    in_poll([this] { link_->end(stranger, input_.ConsumeBool() ? FI_ECONNRESET : FI_ECONNREFUSED); });
  }

  void change_mood() {
    link_->mood = {input_.ConsumeBool(), input_.ConsumeBool(), input_.ConsumeBool() ? FI_ENOMEM : 0,
                   input_.ConsumeBool() ? 2048 : SIZE_MAX};
  }

  void wait() {
    clock_ns += 200 * millisecond_ns;
    for (int i = 0; i < 16; ++i) engine_->progress();
  }

  // `start` gets the buffer and the context.
  void post(size_t length, const std::function<ssize_t(std::span<const iovec>, void*)>& start) {
    Posted& posted = posted_.emplace_back(Posted{std::vector<std::byte>(length)});
    posted.piece = {posted.buffer.data(), length};
    if (start({&posted.piece, 1}, &posted) != 0) posted_.pop_back();
  }

  void send() {
    const uint64_t flags = FI_TAGGED | FI_COMPLETION |
                           any_of(FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE | FI_TRANSMIT_COMPLETE |
                                  FI_MATCH_COMPLETE | FI_FENCE);
    const size_t length = any_length();
    post(length, [&](auto buffer, void* context) {
      return engine_->send(engine_->member(), {buffer, length, 0, flags, 0, 0, context, 0});
    });
  }

  void receive() {
    const uint64_t flags = FI_COMPLETION | input_.PickValueInArray<uint64_t>(
                                               {FI_TAGGED, FI_MSG, FI_MSG | FI_MULTI_RECV,
                                                FI_TAGGED | FI_PEEK, FI_TAGGED | FI_PEEK | FI_DISCARD});
    const fi_addr_t from = input_.ConsumeBool() ? 0 : FI_ADDR_UNSPEC;
    const uint64_t ignore = (flags & FI_TAGGED) != 0 && input_.ConsumeBool() ? UINT64_MAX : 0;
    const size_t length = any_length();
    post(length, [&](auto buffer, void* context) {
      posted_.back().is_multiple = (flags & FI_MULTI_RECV) != 0;
      return engine_->receive(engine_->inbox(), {buffer, length, from, flags, 0, ignore, context, 0});
    });
  }

  void transfer() {
    const uint64_t flags =
        FI_COMPLETION | (input_.ConsumeBool() ? FI_READ : FI_WRITE | any_of(FI_REMOTE_CQ_DATA));
    const RegionKey key{.software_only = input_.ConsumeBool(), .readable = input_.ConsumeBool()};
    const size_t length = any_length();
    post(length, [&](auto buffer, void* context) {
      return engine_->rma(engine_->member(),
                          {buffer, length, 0, flags, 0,
                           regions_.mode().is_basic() ? key.encode() : length % 4, 0, context, 0});
    });
  }

  void atomic() {
    const bool fetches = input_.ConsumeBool();
    const size_t length = 8 * (1 + any_length() / 8);
    post(length, [&](std::span<const iovec> buffer, void* context) {
      return engine_->atomic(engine_->member(), {.operands = buffer,
                                                 .results = buffer.first(fetches ? 1 : 0),
                                                 .length = length,
                                                 .flags = FI_COMPLETION | (fetches ? FI_READ : FI_WRITE),
                                                 .datatype = FI_UINT64,
                                                 .op = FI_SUM,
                                                 .context = context});
    });
  }

  void cancel() {
    if (!posted_.empty())
      engine_->cancel(engine_->member(), input_.ConsumeBool() ? &posted_.front() : &posted_.back());
  }

  void toggle_address() {
    if (addresses_.remove(0)) return engine_->address_removed(0);
    engine_->address_inserted(addresses_.insert(stranger));
  }

  void toggle_region() {
    if (Region* region = regions_.find(region_key_)) {
      engine_->region_closing(*region);
      regions_.remove(*region);
      region_memory_ = std::vector<std::byte>();
      return;
    }
    region_memory_.resize(region_bytes);
    const Region& region =
        regions_.insert(reinterpret_cast<uintptr_t>(region_memory_.data()), region_bytes,
                        Access::local_write | Access::remote_read | Access::remote_write, {}, false);
    region_address_ = region.remote_address;
    region_key_ = region.key;
  }

  void reap() {
    while (!queue_.empty()) {
      const Completion entry = queue_.failure_is_next() ? queue_.pop_failure()->completion : queue_.pop();
      if ((entry.flags & FI_REMOTE_WRITE) != 0) continue;
      const auto found =
          std::ranges::find_if(posted_, [&](const Posted& posted) { return &posted == entry.context; });
      check(found != posted_.end(), "an operation completes once");
      if (!found->is_multiple || (entry.flags & FI_MULTI_RECV) != 0) posted_.erase(found);
    }
  }

  void finish() {
    link_->mood = {};
    // Operations that had not started may dial again after a goodbye.
    for (int i = 0; i < 2; ++i) in_poll([this] { link_->end(stranger, FI_ECONNRESET); });
    reap();
    for (Posted& posted : posted_) engine_->cancel(engine_->member(), &posted);
    reap();
    check(posted_.empty(), "every operation completes");
    check(engine_->census().empty(), "no request outlives its connection");

    on_channel([](ScriptedChannel& /*channel*/) {}, bystander);
    post(8, [&](auto buffer, void* context) {
      const ssize_t result = engine_->send(
          engine_->member(), {buffer, 8, 1, FI_MSG | FI_COMPLETION | FI_INJECT_COMPLETE, 0, 0, context, 0});
      check(result == 0, "other peers go on");
      return result;
    });
    check(queue_.ready() == 1, "other peers go on");
  }

  FuzzedDataProvider input_;
  AddressTable addresses_;
  RegionTable regions_;
  CompletionQueue queue_{0};
  std::vector<std::byte> region_memory_;
  uint64_t region_address_ = 0, region_key_ = 0;
  std::list<Posted> posted_;
  ScriptedLink* link_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace
}  // namespace fuzz
}  // namespace pinion

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  pinion::set_log_sink(&pinion::fuzz::quiet_sink);
  pinion::fuzz::Script(data, size).run();
  return 0;
}
