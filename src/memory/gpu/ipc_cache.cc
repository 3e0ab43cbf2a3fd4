#include "memory/gpu/ipc_cache.h"

#include "base/os/system.h"

namespace pinion {
namespace {

// A mapping keeps the memory from the GPU even after its owner has freed it.
constexpr uint64_t idle_limit_ns = second_ns;

Range range_of(const SharedBuffer& buffer) noexcept { return Range::of(buffer.base, buffer.bytes); }

}  // namespace

// Closing may wait for the GPU, so the lock is let go meanwhile. The mapping stays listed until then, because
// a handle must not be opened while it is being closed.
template <class Condition>
void IpcCache::close_idle(Lock& lock, Stat& reason, Condition condition) noexcept {
  for (auto mapping = mappings_.begin(); mapping != mappings_.end();) {
    if (mapping->users != 0 || mapping->closing || !condition(*mapping)) {
      ++mapping;
      continue;
    }
    mapping->closing = true;
    mapped_bytes_[mapping->context] -= mapping->buffer.bytes;
    lock.unlock();
    // A mapping goes with its context, and the driver must not be given one that has been destroyed.
    if (gpu_.id_at(mapping->address) == mapping->own_id)
      gpu_.close_handle(*mapping->context, mapping->address);
    lock.lock();
    stats_.entries.sub();
    stats_.bytes.sub(mapping->buffer.bytes);
    reason.add();
    index_.erase({mapping->context, mapping->buffer.process, mapping->buffer.id});
    mapping = mappings_.erase(mapping);
  }
}

IpcCache::Mapping* IpcCache::use(Mappings::iterator mapping) noexcept {
  if (mapping->closing) return nullptr;
  ++mapping->users;
  mappings_.splice(mappings_.end(), mappings_, mapping);
  return &*mapping;
}

IpcCache::Mapping* IpcCache::acquire(GpuContext& context, const SharedBuffer& buffer) noexcept try {
  const Key key{&context, buffer.process, buffer.id};
  Lock lock(mutex_);
  if (!index_.contains(key)) {
    // Their owner has freed them, and the driver may refuse a new handle for the same addresses.
    close_idle(lock, stats_.invalidations, [&](const Mapping& old) {
      return old.buffer.process == buffer.process && old.buffer.id != buffer.id &&
             range_of(old.buffer).overlaps(range_of(buffer));
    });
  }
  if (const auto found = index_.find(key); found != index_.end()) {
    stats_.hits.add();
    return use(found->second);
  }
  stats_.misses.add();
  // All that can throw comes before the mapping exists.
  Mappings made{{&context, buffer}};
  size_t& mapped_bytes = mapped_bytes_[&context];
  const auto entry = index_.emplace(key, made.begin()).first;
  made.front().address = gpu_.open_handle(context, buffer.handle);
  if (made.front().address == nullptr) {
    index_.erase(entry);
    return nullptr;
  }
  made.front().own_id = gpu_.id_at(made.front().address);
  mappings_.splice(mappings_.end(), made);
  mapped_bytes += buffer.bytes;
  stats_.entries.add();
  stats_.bytes.add(buffer.bytes);
  is_swept_ = sweeper_.wake();
  return use(entry->second);
} catch (const std::bad_alloc&) {
  return nullptr;
}

void IpcCache::release(Mapping& mapping, size_t budget_bytes) noexcept {
  Lock lock(mutex_);
  const GpuContext* context = mapping.context;
  const size_t& mapped_bytes = mapped_bytes_[context];
  if (!is_swept_) budget_bytes = 0;
  --mapping.users;
  mapping.used_ns = now_ns();
  if (mapped_bytes <= budget_bytes && mappings_.size() <= max_gpu_cache_entries) return;
  // One that can never be kept should not push out the others.
  close_idle(lock, stats_.evictions,
             [&](const Mapping& old) { return old.context == context && old.buffer.bytes > budget_bytes; });
  close_idle(lock, stats_.evictions, [&](const Mapping& old) {
    return mappings_.size() > max_gpu_cache_entries ||
           (old.context == context && mapped_bytes > budget_bytes);
  });
}

void IpcCache::flush() noexcept {
  Lock lock(mutex_);
  close_idle(lock, stats_.evictions, [](const Mapping& /*mapping*/) { return true; });
}

bool IpcCache::sweep() noexcept {
  Lock lock(mutex_);
  const uint64_t now = now_ns();
  close_idle(lock, stats_.evictions,
             [now](const Mapping& old) { return now >= old.used_ns + idle_limit_ns; });
  return !mappings_.empty();
}

}  // namespace pinion
