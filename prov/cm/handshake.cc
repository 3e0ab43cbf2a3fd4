#include "prov/cm/handshake.h"

#include <endian.h>

#include <algorithm>
#include <cstring>

#include "prov/objects/object.h"
#include "prov/offer.h"

namespace pinion {
namespace {

// On the wire: the type, `counts_rma`, the little-endian token, and the data.
constexpr size_t header_bytes = 2 + sizeof(uint64_t);
static_assert(header_bytes + max_connection_data_bytes <= max_notice_bytes);

std::string encode(const Notice& notice) {
  std::string bytes(header_bytes, static_cast<char>(notice.type));
  const uint64_t token = htole64(notice.token);
  bytes[1] = notice.counts_rma ? 1 : 0;
  std::memcpy(&bytes[2], &token, sizeof token);
  return bytes + notice.data;
}

std::optional<Notice> decode(const std::string& bytes) {
  if (bytes.size() < header_bytes || bytes.size() > header_bytes + max_connection_data_bytes)
    return std::nullopt;
  uint64_t token = 0;
  std::memcpy(&token, &bytes[2], sizeof token);
  return Notice{static_cast<Notice::Type>(bytes[0]), le64toh(token), bytes.substr(header_bytes),
                bytes[1] != 0};
}

}  // namespace

std::string connection_data(const void* data, size_t length) {
  if (length == 0) return "";
  require(data != nullptr, FI_EINVAL, "connection data has a length but no address");
  return {static_cast<const char*>(data), std::min(length, max_connection_data_bytes)};
}

bool Handshake::progress() noexcept {
  const bool moved = engine_->progress();
  if (inbox_.empty()) [[likely]]
    return moved;
  for (; !inbox_.empty(); inbox_.pop_front()) {
    shielded([&] { deliver(inbox_.front()); });
  }
  return true;
}

void Handshake::deliver(const PeerEvent& event) {
  if (event.loss) {
    handle_loss(event.peer, *event.loss, event.bytes);
  } else if (const auto notice = decode(event.bytes)) {
    handle(event.peer, *notice);
  } else {
    PINION_WARN("ignoring a malformed connection notice from {}", event.peer.text());
  }
}

int Handshake::send(const Address& peer, const Notice& notice) {
  const std::string bytes = encode(notice);
  return static_cast<int>(-engine_->send_notice(peer, std::as_bytes(std::span(bytes))));
}

void Handshake::on_notice(const Address& from, std::span<const std::byte> notice) noexcept {
  shielded([&] {
    inbox_.push_back({from, std::nullopt, {reinterpret_cast<const char*>(notice.data()), notice.size()}});
  });
}

void Handshake::on_peer_gone(const Address& peer, int error, std::string_view reason) noexcept {
  shielded([&] { inbox_.push_back({peer, error, std::string(reason)}); });
}

}  // namespace pinion
