// Stand-ins for an adapter.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/os/file_descriptor.h"
#include "memory/cache/registrar.h"
#include "memory/range.h"

struct io_uring;

namespace pinion::test {

// Pins real pages as io_uring fixed buffers. Like an adapter, it keeps using them after they are unmapped.
class UringRegistrar final : public Registrar {
 public:
  static bool available();
  UringRegistrar();
  ~UringRegistrar() override;

  int pin(void* address, size_t length, Access access, MemoryKeys& keys) noexcept override;
  void unpin(const MemoryKeys& keys) noexcept override;
  [[nodiscard]] RegistrarLimits limits() const noexcept override { return {slots, size_t{1} << 30}; }

  // Move bytes out of and into the pinned pages, whatever is mapped at their address now.
  void send(const MemoryKeys& keys, const void* address, std::span<uint8_t> wire);
  void receive(const MemoryKeys& keys, void* address, std::span<const uint8_t> wire);

 private:
  static constexpr unsigned slots = 256;
  int run_one();

  std::unique_ptr<io_uring> ring_;
  FileDescriptor wire_;
  std::mutex mutex_;
  std::vector<uint32_t> free_slots_;
};

// Only keeps the books, and refuses what an adapter with these limits would.
class FakeRegistrar final : public Registrar {
 public:
  struct Record {
    Range range;
    Access access;
    size_t number;  // counts from 1
  };

  ~FakeRegistrar() override;

  int pin(void* address, size_t length, Access access, MemoryKeys& keys) noexcept override;
  void unpin(const MemoryKeys& keys) noexcept override;
  [[nodiscard]] RegistrarLimits limits() const noexcept override { return advertised; }
  static const Record& record_of(const MemoryKeys& keys) { return *static_cast<const Record*>(keys.handle); }

  RegistrarLimits advertised{size_t{1} << 20, SIZE_MAX};
  size_t max_keys = SIZE_MAX;
  size_t max_bytes = SIZE_MAX;
  std::function<int(Range, Access)> before_pin;  // may refuse, with an errno
  std::function<void()> after_unpin;

  std::atomic<size_t> attempts{0}, pins{0}, bytes_ever{0}, keys_now{0}, bytes_now{0};
};

}  // namespace pinion::test
