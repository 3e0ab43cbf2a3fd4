#include "prov/objects/error_data.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>

#include "base/os/system.h"
#include "memory/mappings.h"
#include "prov/offer.h"

namespace pinion {
namespace {

// Tells a buffer from most of what an uninitialised entry holds.
bool could_be_buffer(const void* address, size_t size) noexcept {
  constexpr size_t largest_size = size_t{1} << 20;
  const auto start = reinterpret_cast<uintptr_t>(address);
  if (start == 0 || start > UINTPTR_MAX - 2 * largest_size || size > largest_size) return false;
  const Range pages = Range{start, start + std::min(size, max_error_data_bytes)}.whole_pages();
  return is_mapped(pages) && is_accessible(pages, true);
}

}  // namespace

// An entry that is used again still points to what was lent before, perhaps by a queue that has closed. So
// buffers pass from queue to queue and are never freed, and none can be mistaken for the application's.
struct ErrorData::Buffer {
  std::array<char, max_error_data_bytes> bytes{};
  std::atomic<bool> taken{true};
  Buffer* next = nullptr;

  static inline std::atomic<Buffer*> all{nullptr};

  // Null without memory.
  static Buffer* take() noexcept {
    for (Buffer* buffer = all; buffer != nullptr; buffer = buffer->next) {
      if (!buffer->taken.exchange(true)) return buffer;
    }
    auto* buffer = new (std::nothrow) Buffer;
    while (buffer != nullptr && !all.compare_exchange_weak(buffer->next, buffer)) continue;
    return buffer;
  }
  static bool is_lent(const void* address) noexcept {
    const Buffer* buffer = all;
    while (buffer != nullptr && buffer->bytes.data() != address) buffer = buffer->next;
    return buffer != nullptr;
  }
};

ErrorData::~ErrorData() {
  if (buffer_ != nullptr) buffer_->taken = false;
}

void ErrorData::hand_over(std::string_view data, bool is_text, void*& address, size_t& size) noexcept {
  const size_t bytes = std::min(data.size() + (is_text ? 1 : 0), max_error_data_bytes);
  if (size == 0 || Buffer::is_lent(address) || (bytes != 0 && !could_be_buffer(address, size))) {
    if (buffer_ == nullptr && bytes != 0) buffer_ = Buffer::take();
    size = buffer_ != nullptr ? bytes : 0;
    address = size != 0 ? buffer_->bytes.data() : nullptr;
  }
  size = std::min(size, bytes);
  if (size == 0) return;
  data.copy(static_cast<char*>(address), size);
  if (is_text) static_cast<char*>(address)[size - 1] = '\0';
}

const char* describe_error(int code, const void* data, char* buffer, size_t length) noexcept {
  const auto* text = static_cast<const char*>(data);
  if (code == rejected_by_peer) {
    text = "the peer rejected the connection";
  } else if (code == operation_cancelled) {
    text = "the operation was cancelled";
  } else if (code == unknown_source) {
    text = "the sender is not in the address vector";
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
