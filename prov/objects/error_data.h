// The err_data of error entries, for completion queues and event queues alike.
#pragma once

#include <string_view>

#include "prov/objects/fabric.h"

namespace pinion {

// The prov_errno of a rejected connection, whose err_data is the peer's and not a text.
inline constexpr int rejected_by_peer = 1 << 16;
// The prov_errno of the two errors that a caller asks for. They have no err_data, as under the stock
// providers, so programs read them into entries whose err_data they never set.
inline constexpr int operation_cancelled = rejected_by_peer + 1;
inline constexpr int peek_missed = rejected_by_peer + 2;
// The prov_errno of FI_SOURCE_ERR, whose err_data is an address.
inline constexpr int unknown_source = rejected_by_peer + 3;

// Each queue has one, and serialises the calls.
class ErrorData {
 public:
  ErrorData() = default;
  ErrorData(const ErrorData&) = delete;
  ErrorData& operator=(const ErrorData&) = delete;
  ~ErrorData();

  // Copies `data` into the buffer that the entry offers, or else lends one until the next call. What `data`
  // means follows from the entry's prov_errno.
  template <class Entry>
  void hand_over(const Fabric& fabric, std::string_view data, Entry& entry) noexcept {
    size_t none = 0;  // entries had no size before API 1.5
    hand_over(data, entry.prov_errno < rejected_by_peer, entry.err_data,
              fabric.api_version >= FI_VERSION(1, 5) ? entry.err_data_size : none);
  }

 private:
  struct Buffer;

  void hand_over(std::string_view data, bool is_text, void*& address, size_t& size) noexcept;

  Buffer* buffer_ = nullptr;
};

// fi_cq_strerror and fi_eq_strerror.
const char* describe_error(int code, const void* data, char* buffer, size_t length) noexcept;
template <class Queue>
const char* describe_error(Queue* /*queue*/, int code, const void* data, char* buffer,
                           size_t length) noexcept {
  return describe_error(code, data, buffer, length);
}

}  // namespace pinion
