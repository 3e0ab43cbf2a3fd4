#include "memory/gpu/device_copies.h"

#include <rdma/fi_errno.h>

#include <cstring>

#include "base/containers/pieces.h"

namespace pinion {
namespace {

constexpr size_t block_bytes = StagingPool::block_bytes;

// It exists wherever a buffer of the kind `gpu` does.
GpuProcess& process() noexcept { return *GpuProcess::existing(); }

}  // namespace

void DeviceCopies::finish() noexcept {
  filled_bytes_.reset();
  spare_.reset();
  spare_holds_ = {};
  while (!stages_.empty()) retire_oldest();
  if (mapping_ != nullptr) process().ipc.release(*std::exchange(mapping_, nullptr), budget_bytes_);
}

iovec DeviceCopies::run_at(size_t offset, size_t end) const noexcept {
  iovec run{};
  for_each_piece(pieces_, offset, end - offset, [&run](std::byte* address, size_t done, size_t bytes) {
    if (done == 0) run = {address, bytes};
  });
  return run;
}

// False if there is no block, or the driver cannot copy these bytes.
bool DeviceCopies::add_stage(size_t offset, size_t end) noexcept {
  if (kind_ != MemoryKind::gpu || stages_.size() == stages_.capacity()) return false;
  StagingPool::Block block = process().staging.take();
  const iovec run = run_at(offset, std::min(end, offset + block_bytes));
  GpuBuffer buffer;
  if (!block || process().gpu->find(run.iov_base, buffer) != 0) return false;
  stages_.push_back({offset, run, buffer.context, std::move(block)});
  return true;
}

void DeviceCopies::start(Stage& stage, Gpu::Direction direction, const void* other) noexcept {
  const bool to_host = direction == Gpu::Direction::to_host;
  failed_ |= process().gpu->start_copy(
                 *stage.context, direction, to_host ? const_cast<void*>(other) : stage.device.iov_base,
                 to_host ? stage.device.iov_base : other, stage.device.iov_len, stage.copy) != 0;
  (stage.block ? gpu_stats().staged_bytes : gpu_stats().ipc_bytes).add_shared(stage.device.iov_len);
}

bool DeviceCopies::has_ended(Stage& stage, bool wait) noexcept {
  const int error = process().gpu->finish_copy(stage.copy, wait);
  failed_ |= error != 0 && error != FI_EAGAIN;
  return error != FI_EAGAIN;
}

void DeviceCopies::retire_oldest() noexcept {
  std::ignore = has_ended(stages_.front(), true);
  stages_.erase(stages_.begin());
}

std::span<const std::byte> DeviceCopies::fetch(size_t offset, size_t end) noexcept {
  const auto held_by = [](const Stage& stage) { return Range::of(stage.offset, stage.device.iov_len); };
  const Range wanted{offset, offset + 1};
  if (spare_holds_.contains(wanted)) return fetch_now(offset, end);
  while (!stages_.empty() && !held_by(stages_.front()).contains(wanted)) retire_oldest();
  for (size_t next = stages_.empty() ? offset : held_by(stages_.back()).end;
       next < end && add_stage(next, end); next = held_by(stages_.back()).end) {
    start(stages_.back(), Gpu::Direction::to_host, stages_.back().block.get());
    fetched_bytes_ += stages_.back().device.iov_len;
  }
  if (stages_.empty()) return fetch_now(offset, end);
  Stage& oldest = stages_.front();
  if (!has_ended(oldest, false) || failed_) return {};
  return {oldest.block.get() + (offset - oldest.offset), std::min(end, held_by(oldest).end) - offset};
}

std::span<const std::byte> DeviceCopies::fetch_now(size_t offset, size_t end) noexcept {
  if (!spare_holds_.contains({offset, offset + 1})) {
    if (!spare_) spare_.reset(new (std::nothrow) std::byte[block_bytes]);
    spare_holds_ = {offset, std::min(end, offset + block_bytes)};
    fetched_bytes_ += spare_holds_.size();
    failed_ |= !spare_ || !copy_from_device(kind_, pieces_, offset, {spare_.get(), spare_holds_.size()});
  }
  if (failed_) return {};
  return {&spare_[offset - spare_holds_.start], std::min(end, spare_holds_.end) - offset};
}

void DeviceCopies::start_filled() noexcept {
  if (!filled_bytes_) return;
  Stage& stage = stages_.back();
  stage.device.iov_len = *std::exchange(filled_bytes_, std::nullopt);
  start(stage, Gpu::Direction::to_device, stage.block.get());
}

// The GPU takes bytes faster than packets bring them, so waiting for the oldest block is rare and short.
void DeviceCopies::place(size_t offset, size_t end, std::span<const std::byte> bytes) noexcept {
  if (filled_bytes_ && stages_.back().offset + *filled_bytes_ != offset) start_filled();
  // After a failure, each further copy by an adapter could wait for its timeout.
  while (!bytes.empty() && !failed_) {
    if (!filled_bytes_) {
      if (stages_.size() == stages_.capacity()) retire_oldest();
      if (add_stage(offset, end)) {
        filled_bytes_ = 0;
      } else if (!stages_.empty()) {
        retire_oldest();
        continue;
      } else {
        failed_ |= !copy_to_device(kind_, pieces_, offset, bytes);
        return;
      }
    }
    Stage& stage = stages_.back();
    const size_t taken = std::min(bytes.size(), stage.device.iov_len - *filled_bytes_);
    std::memcpy(stage.block.get() + *filled_bytes_, bytes.data(), taken);
    *filled_bytes_ += taken;
    offset += taken;
    bytes = bytes.subspan(taken);
    if (*filled_bytes_ == stage.device.iov_len) start_filled();
  }
}

bool DeviceCopies::import(const SharedBuffer& buffer, uint64_t address, size_t bytes,
                          std::optional<size_t> cache_max_bytes) noexcept {
  const Range wanted = Range::of(address, bytes);
  const iovec run = run_at(0, bytes);
  GpuBuffer own;
  if (kind_ != MemoryKind::gpu || run.iov_len != bytes || wanted.size() != bytes || !stages_.empty() ||
      !Range::of(buffer.base, buffer.bytes).contains(wanted) || process().gpu->find(run.iov_base, own) != 0) {
    return false;
  }
  const void* from = wanted.address();
  if (buffer.process != process().token) {
    mapping_ = buffer.has_handle != 0 ? process().ipc.acquire(*own.context, buffer) : nullptr;
    if (mapping_ == nullptr) return false;
    budget_bytes_ = gpu_cache_budget(cache_max_bytes, *own.context);
    from = mapping_->address + (address - buffer.base);
  } else if (buffer.id == 0 || process().gpu->id_at(from) != buffer.id) {
    return false;
  }
  stages_.push_back({0, run, own.context});
  start(stages_.back(), Gpu::Direction::to_device, from);
  if (mapping_ == nullptr) retire_oldest();
  return true;
}

std::unique_lock<std::mutex> DeviceCopies::borrow(const SharedBuffer& buffer) noexcept {
  GpuProcess* own = GpuProcess::existing();
  if (own == nullptr || buffer.process != own->token) return {};
  return std::unique_lock(own->lending);
}

void DeviceCopies::await_borrowers() noexcept {
  if (GpuProcess* own = GpuProcess::existing()) {
    const std::lock_guard lock(own->lending);
  }
}

bool DeviceCopies::settle() noexcept {
  start_filled();
  while (!stages_.empty() && has_ended(stages_.front(), false)) retire_oldest();
  return stages_.empty();
}

}  // namespace pinion
