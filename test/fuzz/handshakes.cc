// The first bytes that a stranger can send, on either link.
#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "link/local/handshake.h"
#include "link/local/layout.h"
#include "link/verbs/connect/handshake.h"
#include "link/verbs/session/report.h"
#include "test/fuzz/check.h"

namespace pinion::fuzz {
namespace {

using Bytes = std::span<const std::byte>;

bool is_usable(const Address& name) {
  return (name.family == AF_INET || name.family == AF_INET6) && name.port != 0 && !name.text().empty();
}

void try_as_verbs_handshake(Bytes bytes) {
  verbs::Hello hello;
  if (const auto refusal = verbs::decode_hello(bytes, hello)) {
    check(verbs::decode_refusal(verbs::encode(*refusal)) == refusal, "a refusal reaches the other side");
  } else {
    const auto again = verbs::encode(hello);
    check(bytes.size() >= again.size() && std::equal(again.begin(), again.end(), bytes.begin()),
          "a hello has one encoding");
    check(is_usable(hello.name) && hello.packet_bytes >= min_packet_bytes, "an accepted hello is usable");
  }
  if (const auto refusal = verbs::decode_refusal(bytes)) {
    check(std::strlen(verbs::describe(*refusal)) != 0, "every refusal has a text");
  }
}

void try_as_report(Bytes bytes) {
  const std::optional<verbs::Report> report = verbs::decode_report(bytes);
  if (!report) return;
  std::array<std::byte, verbs::Report::max_bytes> again{};
  check(std::ranges::equal(std::span(again).first(verbs::encode(*report, again)), bytes),
        "a report has one encoding");
  check(!report->rails.empty() && std::ranges::all_of(report->rails, is_usable),
        "an accepted report is usable");
}

void try_as_local_handshake(Bytes bytes) {
  try {
    const local::Handshake handshake = local::parse_handshake(bytes);
    check(bytes.size() == sizeof handshake && handshake.version == wire_version &&
              handshake.step <= local::Step::exhausted && handshake.doorbell_slot < local::max_connections &&
              is_usable(handshake.name),
          "an accepted handshake is usable");
  } catch (const Error& error) {
    check(error.code() == FI_EINVAL, "a bad handshake gives FI_EINVAL");
  }
}

}  // namespace
}  // namespace pinion::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  pinion::fuzz::try_as_verbs_handshake(bytes);
  pinion::fuzz::try_as_report(bytes);
  pinion::fuzz::try_as_local_handshake(bytes);
  return 0;
}
