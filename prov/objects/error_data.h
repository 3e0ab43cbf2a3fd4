// The err_data of error entries, for completion queues and event queues alike.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string>

#include "base/os/system.h"
#include "prov/objects/fabric.h"
#include "prov/offer.h"

namespace pinion {

// Copies `data` into the caller's buffer if the entry brings one, and otherwise lends it from `lent`.
// Text keeps its final zero even when it is cut.
template <class Entry>
void hand_over_error_data(const Fabric& fabric, std::string data, bool text, std::string& lent,
                          Entry& entry) {
  const size_t bytes = std::min(data.size() + (text ? 1 : 0), max_error_data_bytes);
  const bool has_size = fabric.api_version >= FI_VERSION(1, 5);
  // An entry that is used again still points to what was lent before.
  const bool own_buffer =
      has_size && entry.err_data_size != 0 && entry.err_data != nullptr && entry.err_data != lent.data();
  if (!own_buffer) {
    lent.resize(max_error_data_bytes);
    entry.err_data = bytes != 0 ? lent.data() : nullptr;
  }
  const size_t copied = own_buffer ? std::min(bytes, entry.err_data_size) : bytes;
  if (has_size) entry.err_data_size = copied;
  if (copied == 0) return;
  if (text) data[copied - 1] = '\0';
  std::memcpy(entry.err_data, data.data(), copied);
}

// The prov_errno of a rejected connection, whose err_data is the peer's and not a text.
inline constexpr int rejected_by_peer = 1 << 16;
// The prov_errno of the two errors that a caller asks for. They have no err_data, as under the stock
// providers, so programs read them into entries whose err_data they never set.
inline constexpr int receive_cancelled = rejected_by_peer + 1;
inline constexpr int peek_missed = rejected_by_peer + 2;

// fi_cq_strerror and fi_eq_strerror.
template <class Queue>
const char* describe_error(Queue* /*queue*/, int code, const void* data, char* buffer,
                           size_t length) noexcept {
  const auto* text = static_cast<const char*>(data);
  if (code == rejected_by_peer) {
    text = "the peer rejected the connection";
  } else if (code == receive_cancelled) {
    text = "the receive was cancelled";
  } else if (code == peek_missed) {
    text = "no such message has arrived";
  } else if (text == nullptr || *text == '\0') {
    text = error_text(code < 0 ? -code : code);
  }
  if (buffer == nullptr || length == 0) return text;
  std::ignore = std::snprintf(buffer, length, "%s", text);
  return buffer;
}

}  // namespace pinion
