// Encoding and checking the private data.
#include "link/verbs/connect/handshake.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <utility>

#include "device/cm.h"
#include "link/link.h"

namespace pinion::verbs {
namespace {

static_assert(std::endian::native == std::endian::little, "fields go on the wire as they are in memory");

// The same in every version.
struct Preamble {
  uint16_t magic = 0x6e50;  // "Pn"
  uint16_t version = wire_version;
};

// One word holds the purpose, the IP version and the context, since rdma_cm has room for no more.
constexpr uint16_t purpose_mask = 0x7, ipv6_bit = 0x8;
constexpr int context_shift = 4;

uint16_t packed_word(const Hello& hello) noexcept {
  return static_cast<uint16_t>(hello.purpose) | (hello.name.family == AF_INET6 ? ipv6_bit : 0) |
         hello.context << context_shift;
}

// The fields behind the preamble, in their order on the wire. Each is as wide there as it is here.
void for_each_field(auto& hello, auto& word, auto visit) noexcept {
  const auto each = [&](auto&... fields) { (visit(fields), ...); };
  each(word, hello.name.port, hello.name.ip, hello.incarnation, hello.name.connection, hello.scratch_address,
       hello.scratch_key, hello.packet_bytes, hello.features, hello.rail, hello.serial, hello.related);
}

std::optional<Refusal> check_preamble(std::span<const std::byte> data) noexcept {
  const Preamble own;
  Preamble sent;
  if (data.size() < sizeof sent) return Refusal::malformed;
  std::memcpy(&sent, data.data(), sizeof sent);
  if (sent.magic != own.magic) return Refusal::malformed;
  if (sent.version != own.version) return Refusal::version;
  return std::nullopt;
}

}  // namespace

std::array<std::byte, 56> encode(const Hello& hello) noexcept {
  std::array<std::byte, private_data_bytes> data{};
  std::byte* next = data.data();
  const auto put = [&](const auto& field) {
    next = static_cast<std::byte*>(mempcpy(next, &field, sizeof field));
  };
  put(Preamble{});
  const uint16_t word = packed_word(hello);
  for_each_field(hello, word, put);
  return data;
}

std::array<std::byte, 5> encode(Refusal refusal) noexcept {
  const Preamble preamble;
  std::array<std::byte, 5> data{};
  std::memcpy(data.data(), &preamble, sizeof preamble);
  data.back() = static_cast<std::byte>(refusal);
  return data;
}

std::optional<Refusal> decode_hello(std::span<const std::byte> data, Hello& hello) noexcept {
  if (const auto refusal = check_preamble(data)) return refusal;
  if (data.size() < private_data_bytes) return Refusal::malformed;
  hello = {};
  uint16_t word = 0;
  const std::byte* next = &data[sizeof(Preamble)];
  for_each_field(hello, word, [&](auto& field) {
    std::memcpy(&field, std::exchange(next, next + sizeof field), sizeof field);
  });
  hello.purpose = static_cast<Purpose>(word & purpose_mask);
  hello.name.family = (word & ipv6_bit) != 0 ? AF_INET6 : AF_INET;
  hello.context = word >> context_shift;
  const bool has_ip = hello.name.family == AF_INET6 ||
                      std::all_of(hello.name.ip.begin() + 4, hello.name.ip.end(), std::logical_not{});
  const bool valid = hello.purpose >= Purpose::messages && hello.purpose < Purpose::knock &&
                     hello.rail < max_rails && word == packed_word(hello) && has_ip &&
                     !hello.name.is_wildcard() && hello.context < max_contexts &&
                     hello.name.port > hello.context && hello.packet_bytes >= min_packet_bytes;
  return valid ? std::nullopt : std::optional(Refusal::malformed);
}

std::optional<Refusal> decode_refusal(std::span<const std::byte> data) noexcept {
  const std::optional<Refusal> fault = check_preamble(data);
  if (fault == Refusal::version) return fault;
  if (fault || data.size() <= sizeof(Preamble)) return std::nullopt;
  const auto refusal = static_cast<Refusal>(data[sizeof(Preamble)]);
  return refusal >= Refusal::crossed && refusal <= Refusal::not_polling ? refusal : Refusal::malformed;
}

const char* describe(Refusal refusal) noexcept {
  switch (refusal) {
    case Refusal::crossed:
      return "its own request to us did not complete";
    case Refusal::busy:
      return "it cannot make another queue pair: check its log and its memlock limit";
    case Refusal::version:
      return "it runs another version of Pinion's wire protocol";
    case Refusal::no_connection:
      return "it has closed the connection";
    case Refusal::not_polling:
      return "it is not polling";
    case Refusal::malformed:
      break;
  }
  return "its handshake is not Pinion's";
}

}  // namespace pinion::verbs
