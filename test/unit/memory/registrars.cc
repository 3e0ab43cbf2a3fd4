#include "unit/memory/registrars.h"

#include <gtest/gtest.h>
#include <liburing.h>
#include <sys/mman.h>

namespace pinion::test {

bool UringRegistrar::available() {
  io_uring ring{};
  if (io_uring_queue_init(1, &ring, 0) != 0) return false;
  const bool sparse = io_uring_register_buffers_sparse(&ring, 1) == 0;
  io_uring_queue_exit(&ring);
  return sparse;
}

UringRegistrar::UringRegistrar()
    : ring_(std::make_unique<io_uring>()), wire_(memfd_create("wire", MFD_CLOEXEC)) {
  EXPECT_EQ(io_uring_queue_init(2, ring_.get(), 0), 0);
  EXPECT_EQ(io_uring_register_buffers_sparse(ring_.get(), slots), 0);
  for (uint32_t slot = 0; slot < slots; ++slot) free_slots_.push_back(slot);
}

UringRegistrar::~UringRegistrar() {
  EXPECT_EQ(free_slots_.size(), slots) << "registrations leaked";
  io_uring_queue_exit(ring_.get());
}

int UringRegistrar::pin(void* address, size_t length, Access /*access*/, MemoryKeys& keys) noexcept {
  const std::lock_guard lock(mutex_);
  if (free_slots_.empty()) return ENOMEM;
  const iovec buffer{address, length};
  const int result =
      io_uring_register_buffers_update_tag(ring_.get(), free_slots_.back(), &buffer, nullptr, 1);
  if (result < 0) return -result;
  keys.lkey = free_slots_.back();
  free_slots_.pop_back();
  return 0;
}

void UringRegistrar::unpin(const MemoryKeys& keys) noexcept {
  const std::lock_guard lock(mutex_);
  const iovec nothing{};
  EXPECT_EQ(io_uring_register_buffers_update_tag(ring_.get(), keys.lkey, &nothing, nullptr, 1), 1);
  free_slots_.push_back(keys.lkey);
}

int UringRegistrar::run_one() {
  io_uring_cqe* done = nullptr;
  while (io_uring_submit_and_wait(ring_.get(), 1) == -EINTR || io_uring_peek_cqe(ring_.get(), &done) != 0) {
  }
  const int result = done->res;
  io_uring_cqe_seen(ring_.get(), done);
  return result;
}

void UringRegistrar::send(const MemoryKeys& keys, const void* address, std::span<uint8_t> wire) {
  io_uring_prep_write_fixed(io_uring_get_sqe(ring_.get()), wire_.get(), address, wire.size(), 0,
                            static_cast<int>(keys.lkey));
  ASSERT_EQ(run_one(), std::ssize(wire));
  ASSERT_EQ(pread(wire_.get(), wire.data(), wire.size(), 0), std::ssize(wire));
}

void UringRegistrar::receive(const MemoryKeys& keys, void* address, std::span<const uint8_t> wire) {
  ASSERT_EQ(pwrite(wire_.get(), wire.data(), wire.size(), 0), std::ssize(wire));
  io_uring_prep_read_fixed(io_uring_get_sqe(ring_.get()), wire_.get(), address, wire.size(), 0,
                           static_cast<int>(keys.lkey));
  ASSERT_EQ(run_one(), std::ssize(wire));
}

FakeRegistrar::~FakeRegistrar() { EXPECT_EQ(keys_now, 0U) << "registrations leaked"; }

int FakeRegistrar::pin(void* address, size_t length, Access access, MemoryKeys& keys) noexcept {
  ++attempts;
  const Range range = Range::of(address, length);
  if (const int error = before_pin ? before_pin(range, access) : 0) return error;
  const size_t bytes = range.whole_pages().size();
  if (keys_now >= max_keys || bytes > max_bytes - bytes_now) return ENOMEM;
  ++keys_now;
  bytes_now += bytes;
  bytes_ever += bytes;
  keys.handle = new Record{range, access, ++pins};
  return 0;
}

void FakeRegistrar::unpin(const MemoryKeys& keys) noexcept {
  const std::unique_ptr<Record> record(static_cast<Record*>(keys.handle));
  --keys_now;
  bytes_now -= record->range.whole_pages().size();
  if (after_unpin) after_unpin();
}

}  // namespace pinion::test
