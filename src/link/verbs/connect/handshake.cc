// Encoding and checking the private data.
#include "link/verbs/connect/handshake.h"

#include <endian.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "device/cm.h"
#include "link/link.h"

namespace pinion::verbs {
namespace {

// The same in every version.
struct Preamble {
  uint16_t magic = htole16(0x6e50);  // "Pn"
  uint16_t version = htole16(wire_version);
};

struct WireHello {
  Preamble preamble;
  uint8_t purpose;
  uint8_t ip_version;
  uint16_t port;
  std::array<uint8_t, 16> ip;
  uint64_t incarnation;
  uint64_t scratch_address;
  uint32_t scratch_key;
  uint16_t packet_bytes;
  uint16_t features;
  uint32_t serial;
  uint32_t related;
};
static_assert(sizeof(WireHello) == private_data_bytes && std::has_unique_object_representations_v<WireHello>);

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
  return std::bit_cast<std::array<std::byte, 56>>(WireHello{
      .purpose = static_cast<uint8_t>(hello.purpose),
      .ip_version = static_cast<uint8_t>(hello.name.family == AF_INET6 ? 6 : 4),
      .port = htole16(hello.name.port),
      .ip = hello.name.ip,
      .incarnation = htole64(hello.incarnation),
      .scratch_address = htole64(hello.scratch_address),
      .scratch_key = htole32(hello.scratch_key),
      .packet_bytes = htole16(hello.packet_bytes),
      .features = htole16(hello.features),
      .serial = htole32(hello.serial),
      .related = htole32(hello.related),
  });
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
  WireHello wire{};
  if (data.size() < sizeof wire) return Refusal::malformed;
  std::memcpy(&wire, data.data(), sizeof wire);
  hello = {
      .purpose = static_cast<Purpose>(wire.purpose),
      .name = {.ip = wire.ip,
               .port = le16toh(wire.port),
               .family = static_cast<uint16_t>(wire.ip_version == 6 ? AF_INET6 : AF_INET)},
      .incarnation = le64toh(wire.incarnation),
      .scratch_address = le64toh(wire.scratch_address),
      .scratch_key = le32toh(wire.scratch_key),
      .packet_bytes = le16toh(wire.packet_bytes),
      .features = le16toh(wire.features),
      .serial = le32toh(wire.serial),
      .related = le32toh(wire.related),
  };
  const bool is_ipv4 = wire.ip_version == 4 && std::all_of(wire.ip.begin() + 4, wire.ip.end(),
                                                           [](uint8_t byte) { return byte == 0; });
  const bool valid = (hello.purpose == Purpose::messages || hello.purpose == Purpose::rma) &&
                     (is_ipv4 || wire.ip_version == 6) && !hello.name.is_wildcard() && hello.name.port != 0 &&
                     hello.packet_bytes >= min_packet_bytes;
  return valid ? std::nullopt : std::optional(Refusal::malformed);
}

std::optional<Refusal> decode_refusal(std::span<const std::byte> data) noexcept {
  const std::optional<Refusal> fault = check_preamble(data);
  if (fault == Refusal::version) return fault;
  if (fault || data.size() <= sizeof(Preamble)) return std::nullopt;
  const auto refusal = static_cast<Refusal>(data[sizeof(Preamble)]);
  return refusal >= Refusal::crossed && refusal <= Refusal::no_connection ? refusal : Refusal::malformed;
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
    case Refusal::malformed:
      break;
  }
  return "its handshake is not Pinion's";
}

}  // namespace pinion::verbs
