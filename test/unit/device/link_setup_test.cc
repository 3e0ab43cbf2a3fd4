// The parts of the verbs link that touch no device: the handshake, reports and the plan of sizes.
#include <gtest/gtest.h>

#include "link/link.h"
#include "link/verbs/connect/handshake.h"
#include "link/verbs/queue/sizing.h"
#include "link/verbs/session/report.h"

namespace pinion::verbs {
namespace {

const Hello sample{.purpose = Purpose::rma,
                   .context = 0x123,
                   .name = {.ip = {10, 0, 0, 9}, .port = 0x1234, .family = AF_INET, .connection = 0x08070605},
                   .incarnation = 0x04030201,
                   .scratch_address = 0x1817161514131211,
                   .scratch_key = 0x24232221,
                   .packet_bytes = 0x2040,
                   .features = 0x80,
                   .rail = 3,
                   .serial = 5,
                   .related = 6};

std::optional<Refusal> fault_with(size_t offset, std::initializer_list<uint8_t> bytes) {
  auto data = encode(sample);
  for (const uint8_t byte : bytes) data.at(offset++) = std::byte{byte};
  Hello hello;
  return decode_hello(data, hello);
}

TEST(Handshake, HasTheDocumentedLayout) {
  // clang-format off
  const std::array<uint8_t, 56> expected{
      'P', 'n', wire_version, 0,  0x34, 0x12,  0x34, 0x12,
      10, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
      1, 2, 3, 4,  5, 6, 7, 8,
      0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x17, 0x18,  0x21, 0x22, 0x23, 0x24,
      0x40, 0x20,  0x80,  3,  5, 0, 0, 0,  6, 0, 0, 0};
  // clang-format on
  EXPECT_EQ((std::bit_cast<std::array<uint8_t, 56>>(encode(sample))), expected);
}

TEST(Handshake, CarriesBothAddressFamilies) {
  Hello sent = sample;
  for (const Address& name :
       {sample.name, Address{{0xfd, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}, 999, AF_INET6}}) {
    sent.name = name;
    Hello received;
    EXPECT_EQ(decode_hello(encode(sent), received), std::nullopt);
    EXPECT_EQ(received, sent);
  }
}

TEST(Handshake, BadFieldsAreRefused) {
  EXPECT_EQ(fault_with(0, {'X'}), Refusal::malformed);
  EXPECT_EQ(fault_with(2, {wire_version + 1}), Refusal::version);
  EXPECT_EQ(fault_with(4, {0}), Refusal::malformed);  // purpose
  EXPECT_EQ(fault_with(4, {6}), Refusal::malformed);  // a knock has no hello
  EXPECT_EQ(fault_with(47, {max_rails}), Refusal::malformed);
  EXPECT_EQ(fault_with(5, {0x40}), Refusal::malformed);        // context
  EXPECT_EQ(fault_with(6, {0x23, 1}), Refusal::malformed);     // context 0 would have no port
  EXPECT_EQ(fault_with(6, {0, 0}), Refusal::malformed);        // port
  EXPECT_EQ(fault_with(8, {0, 0, 0, 0}), Refusal::malformed);  // wildcard
  EXPECT_EQ(fault_with(12, {1}), Refusal::malformed);          // beyond an IPv4 address
  EXPECT_EQ(fault_with(44, {0, 4}), Refusal::malformed);       // packets too small
  const auto data = encode(sample);
  Hello hello;
  for (size_t length = 0; length < data.size(); ++length) {
    EXPECT_EQ(decode_hello(std::span(data).first(length), hello), Refusal::malformed) << length;
  }
}

TEST(Handshake, OurRejectionsDifferFromOthers) {
  auto data = encode(Refusal::crossed);
  EXPECT_EQ(decode_refusal(data), Refusal::crossed);
  EXPECT_EQ(decode_refusal(std::span(data).first(4)), std::nullopt);
  EXPECT_EQ(decode_refusal(std::array<std::byte, 56>{}), std::nullopt);
  data[4] = std::byte{99};
  EXPECT_EQ(decode_refusal(data), Refusal::malformed);
  data[2] = std::byte{wire_version + 1};
  EXPECT_EQ(decode_refusal(data), Refusal::version);
}

TEST(Report, CarriesItsCountsAndRailsAndNothingMalformed) {
  const Report sent{0x04030201, 7, {{{10, 0, 0, 9}, 0x1234, AF_INET}, {{0xfd, 1}, 99, AF_INET6}}};
  std::array<std::byte, Report::max_bytes> data{};
  ASSERT_EQ(encode(sent, data), 48U);
  EXPECT_EQ(decode_report(std::span(data).first(48)), sent);
  for (const size_t length : {0, 8, 27, 49, 68})
    EXPECT_EQ(decode_report(std::span(data).first(length)), std::nullopt);
  data[26] = std::byte{5};  // an IP version
  EXPECT_EQ(decode_report(std::span(data).first(48)), std::nullopt);
}

constexpr DeviceLimits large{.cq_entries = 1 << 22, .queue_depth = 32768, .shared_receives = 32767};
constexpr DeviceLimits unshared{.cq_entries = 1 << 20, .queue_depth = 4096, .shared_receives = 0};
constexpr DeviceLimits tiny{.cq_entries = 100, .queue_depth = 8, .shared_receives = 10};

TEST(Sizing, FitsTheAllowanceAndTheDevice) {
  for (const DeviceLimits& limits : {large, unshared, tiny}) {
    for (size_t allowance = 32 << 10; allowance < (64 << 20); allowance += allowance / 8) {
      const Sizing sizing = plan_sizes(limits, allowance);
      SCOPED_TRACE(allowance);
      EXPECT_LE(sizing.pinned_bytes(), allowance);
      EXPECT_GE(sizing.packet_bytes, min_packet_bytes);
      EXPECT_LE(sizing.cq_entries(), limits.cq_entries);
      EXPECT_LE(sizing.send_depth, limits.queue_depth);
      EXPECT_LE(sizing.receive_buffers, sizing.receive_credits);
      EXPECT_GE(sizing.send_credits, sizing.send_depth);
      EXPECT_LE(sizing.receive_buffers, sizing.shared_receives ? limits.shared_receives : UINT32_MAX);
    }
  }
}

TEST(Sizing, AQuarterOfEightMebibytesKeepsFullPackets) {
  EXPECT_EQ(plan_sizes(large, 2 << 20).packet_bytes, plan_sizes(large, SIZE_MAX).packet_bytes);
}

TEST(Sizing, APeersOwnBuffersLeaveRoomIn32KiB) {
  EXPECT_LE(plan_sizes(unshared, SIZE_MAX).packet_bytes * max_peer_receives, 26U << 10);
}

}  // namespace
}  // namespace pinion::verbs
