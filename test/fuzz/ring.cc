// A ring of the local link, which the peer can overwrite at any time. Untouched, it must lose nothing.
#include "link/local/ring.h"

#include <fuzzer/FuzzedDataProvider.h>

#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "test/fuzz/check.h"

namespace pinion::fuzz {
namespace {

using namespace local;
using Bytes = std::span<const std::byte>;

bool lies_in(Bytes part, Bytes whole) {
  return part.data() >= whole.data() && part.data() + part.size() <= whole.data() + whole.size();
}

class Script {
 public:
  Script(const uint8_t* data, size_t size) : input_(data, size) {}

  void run() {
    constexpr std::array steps{&Script::write,   &Script::write,        &Script::read,
                               &Script::read,    &Script::forge_header, &Script::forge_position,
                               &Script::scribble};
    while (input_.remaining_bytes() != 0) (this->*input_.PickValueInArray(steps))();
  }

 private:
  static inline std::array<Block, pool_blocks> pool{};

  // Near the writer's position, where it matters.
  uint32_t any_stamp() { return stamp_at(writer_.position() + input_.ConsumeIntegral<int16_t>()); }

  void write() {
    const auto bytes =
        input_.ConsumeIntegralInRange<size_t>(0, input_.ConsumeBool() ? 200 : max_packet_bytes);
    const uint32_t stamp = any_stamp();
    const uint32_t lines = lines_for(bytes);
    if (!writer_.refresh_consumed()) return check(tampered_, "an honest reader is believed");
    std::ignore = writer_.wrap_for(lines);
    if (!writer_.fits(lines)) return;
    // Each line of the payload looks like a header to a reader that strays into it.
    std::vector<std::byte> packet(bytes);
    const EntryHeader decoy{stamp, 1, EntryHeader::in_ring};
    for (size_t at = line_bytes - sizeof decoy; at + sizeof decoy <= bytes; at += line_bytes) {
      std::memcpy(&packet[at], &decoy, sizeof decoy);
    }
    check(lies_in({writer_.packet(), bytes}, std::as_bytes(std::span(ring_->lines))),
          "a write stays in the ring");
    std::ranges::copy(packet, writer_.packet());
    writer_.publish(lines, bytes, EntryHeader::in_ring);
    unread_.push_back(std::move(packet));
  }

  void read() {
    using enum RingReader::Found;
    Bytes bytes;
    const bool is_one_line = input_.ConsumeBool() && reader_.has_entry() && reader_.take_one_line(bytes);
    const RingReader::Found found = is_one_line ? packet : reader_.next(bytes);
    if (found == packet) {
      const auto in_block = [bytes](const Block& block) { return lies_in(bytes, block.bytes); };
      check(lies_in(bytes, std::as_bytes(std::span(ring_->lines))) || std::ranges::any_of(pool, in_block),
            "a packet lies in the ring or in one block");
    }
    if (!tampered_ && found != wrap) {
      check(found == (unread_.empty() ? nothing : packet), "the reader finds what was written, and no more");
      if (found == packet) {
        check(std::ranges::equal(bytes, unread_.front()), "a packet arrives unchanged");
        unread_.pop_front();
      }
    }
    if (input_.ConsumeBool()) reader_.release();
  }

  void forge_header() {
    tampered_ = true;
    RingLine& line = ring_->lines[input_.ConsumeIntegralInRange<uint32_t>(0, ring_lines - 1)];
    line.header.store({any_stamp(), input_.ConsumeIntegral<uint16_t>(), input_.ConsumeIntegral<uint16_t>()});
  }

  void forge_position() {
    tampered_ = true;
    ring_->consumed +=
        input_.ConsumeBool() ? input_.ConsumeIntegral<int8_t>() : input_.ConsumeIntegral<int32_t>();
  }

  void scribble() {
    tampered_ = true;
    auto* start = reinterpret_cast<std::byte*>(ring_->lines.data());
    input_.ConsumeData(start + input_.ConsumeIntegralInRange<size_t>(0, sizeof ring_->lines - 16), 16);
  }

  FuzzedDataProvider input_;
  std::unique_ptr<Ring> ring_ = std::make_unique<Ring>();
  RingWriter writer_{*ring_};
  RingReader reader_{*ring_, pool};
  std::deque<std::vector<std::byte>> unread_;
  bool tampered_ = false;
};

}  // namespace
}  // namespace pinion::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  pinion::fuzz::Script(data, size).run();
  return 0;
}
