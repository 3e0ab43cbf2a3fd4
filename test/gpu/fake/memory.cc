// The fake driver's allocations, and their export to other processes and to adapters.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "test/gpu/fake/state.h"

namespace pinion::cuda {
namespace {

using Kind = Mapping::Kind;

constexpr size_t arena_bytes = size_t{8} << 30;
constexpr size_t page = 4096;
constexpr auto already_mapped = static_cast<Result>(208);

struct Exported {
  int pid, fd;
  ino_t inode;
  Pointer base;
  size_t bytes;
};

size_t rounded(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

Pointer arena() {
  static const Pointer start = rounded(pointer_to(mmap(nullptr, arena_bytes + virtual_chunk_bytes, PROT_NONE,
                                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
                                       virtual_chunk_bytes);
  return start;
}

bool is_in_arena(Pointer address) { return address - arena() < arena_bytes; }

// The lowest gap, so that freed addresses come back at once. A hole follows each range.
Pointer reserve(size_t bytes) {
  Pointer start = arena();
  for (const auto& [other, size] : state().reserved) {
    if (start + bytes < other) break;
    start = rounded(other + size + 1, virtual_chunk_bytes);
  }
  if (!is_in_arena(start + bytes)) misuse("the address space is used up");
  state().reserved[start] = bytes;
  return start;
}

size_t used_bytes(int device) {
  std::erase_if(state().physicals, [](const auto& physical) {
    return physical.use_count() == 1 && flock(physical->fd, LOCK_EX | LOCK_NB) == 0;
  });
  size_t used = 0;
  for (const auto& physical : state().physicals) used += physical->device == device ? physical->bytes : 0;
  return used;
}

std::shared_ptr<Physical> make_physical(size_t bytes, int device) {
  bytes = rounded(bytes, page);
  if (used_bytes(device) + bytes > fake_cuda.capacity_bytes) return nullptr;
  const int fd = memfd_create("fake-gpu", MFD_CLOEXEC);
  if (ftruncate(fd, static_cast<off_t>(bytes)) != 0) misuse("no file for device memory");
  auto physical = state().physicals.emplace_back(std::make_shared<Physical>(fd, bytes));
  physical->device = device;
  return physical;
}

Mapping& add_mapping(Pointer address, Kind kind, size_t bytes, std::shared_ptr<Physical> physical) {
  const Context context = kind == Kind::pooled || kind == Kind::virtual_chunk ? nullptr : &Call::context();
  const uint64_t id = fake_cuda.repeats_ids ? address : ++state().last_id;
  return state().mappings[address] = {kind, bytes, std::move(physical), context, id};
}

Result allocate(Pointer* address, size_t bytes, Kind kind) {
  const Call call;
  auto physical = make_physical(bytes, Call::context().device);
  if (!physical) return out_of_memory;
  add_mapping(*address = reserve(bytes), kind, bytes, std::move(physical));
  return success;
}

Result remove_mapping(Pointer address, std::initializer_list<Kind> kinds) {
  const auto found = state().mappings.find(address);
  if (found == state().mappings.end() || std::ranges::count(kinds, found->second.kind) == 0)
    return invalid_value;
  check_not_being_copied(address, found->second.bytes);
  if (found->second.kind != Kind::virtual_chunk) state().reserved.erase(address);
  state().mappings.erase(found);
  return success;
}

// A description of its own, whose lock lasts for as long as it is open or mapped.
int open_shared(int pid, int fd) {
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  const int opened = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (opened >= 0) flock(opened, LOCK_SH);
  return opened;
}

ino_t inode_of(int fd) {
  struct stat status {};
  return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

// The bytes behind an address, as far as they are contiguous; none for a hole.
std::pair<std::byte*, size_t> bytes_at(Pointer address) {
  if (!is_in_arena(address)) return {address_of(address), SIZE_MAX};
  const auto* found = mapping_at(address);
  if (found == nullptr) return {nullptr, 0};
  const size_t offset = address - found->first;
  return {found->second.physical->data + offset, found->second.bytes - offset};
}

// Calls visit(mapping, offset in it, bytes done, bytes) for each part of whole pages. False at a hole, or at
// memory that no adapter may pin.
template <class Visit>
bool for_each_pinnable(Pointer address, size_t bytes, Visit visit) {
  for (size_t done = 0; done < bytes;) {
    const auto* found = mapping_at(address + done);
    if (found == nullptr || found->second.kind == Kind::managed || found->second.kind == Kind::pooled)
      return false;
    const size_t offset = address + done - found->first;
    const size_t part = std::min(bytes - done, found->second.physical->bytes - offset);
    visit(found->second, offset, done, part);
    done += part;
  }
  return true;
}

void* map_pages(uint64_t address, size_t bytes) {
  const std::lock_guard lock(state().mutex);
  if (!for_each_pinnable(address, bytes, [](auto&&...) {})) return nullptr;
  auto* view = static_cast<std::byte*>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  for_each_pinnable(address, bytes, [view](const Mapping& mapping, size_t offset, size_t done, size_t part) {
    const int fd = open_shared(getpid(), mapping.physical->fd);
    if (mmap(view + done, part, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
             static_cast<off_t>(offset)) == MAP_FAILED) {
      misuse("device memory cannot be mapped for the adapter");
    }
    close(fd);
  });
  return view;
}

uint64_t dmabuf_address(int fd) {
  uint64_t address = 0;
  return pread(fd, &address, sizeof address, 0) == sizeof address ? address : 0;
}

}  // namespace

pinion::fake_cuda::Controls fake_cuda{.map_pages = map_pages, .dmabuf_address = dmabuf_address};

Physical::Physical(int file, size_t size)
    : fd(file),
      bytes(size),
      data(static_cast<std::byte*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0))) {}

Physical::~Physical() {
  munmap(data, bytes);
  close(fd);
}

std::pair<const Pointer, Mapping>* mapping_at(Pointer address) {
  auto after = state().mappings.upper_bound(address);
  if (after == state().mappings.begin()) return nullptr;
  --after;
  return address - after->first < after->second.bytes ? &*after : nullptr;
}

bool is_copyable(const Copy& copy) {
  for (const Pointer side : {copy.into, copy.from}) {
    for (size_t done = 0, run = 0; done < copy.bytes; done += std::min(run, copy.bytes)) {
      run = bytes_at(side + done).second;
      if (run == 0) return false;
    }
  }
  return true;
}

void carry_out(const Copy& copy) {
  for (size_t done = 0; done < copy.bytes;) {
    const auto [into, room] = bytes_at(copy.into + done);
    const auto [from, held] = bytes_at(copy.from + done);
    const size_t bytes = std::min({room, held, copy.bytes - done});
    if (bytes == 0) misuse("a copy ran into memory that had been freed");
    std::memmove(into, from, bytes);
    done += bytes;
  }
}

void free_all_of(Context context) {
  std::erase_if(state().mappings, [context](const auto& entry) {
    return entry.second.context == context && state().reserved.erase(entry.first) != 0;
  });
}

Result cuPointerGetAttributes(unsigned count, PointerAttribute* names, void** values, Pointer address) {
  const Call call;
  if (!state().initialised) return not_initialized;
  const auto* found = mapping_at(address);
  const Mapping* mapping = found != nullptr ? &found->second : nullptr;
  const Mapping& shown = mapping != nullptr ? *mapping : Mapping{};
  for (unsigned index = 0; index < count; ++index) {
    const auto give = [&](auto value) { std::memcpy(values[index], &value, sizeof value); };
    switch (names[index]) {
        // clang-format off
      case PointerAttribute::context:        give(shown.context); break;
      case PointerAttribute::memory_type:    give(mapping != nullptr ? device_memory : 0U); break;
      case PointerAttribute::sync_memops:    give(shown.sync_memops ? 1U : 0U); break;
      case PointerAttribute::buffer_id:      give(shown.id); break;
      case PointerAttribute::is_managed:     give(shown.kind == Kind::managed ? 1U : 0U); break;
      case PointerAttribute::device_ordinal: give(shown.physical ? shown.physical->device : -2); break;
      default:                               give(uint64_t{0});  // Open MPI asks for its pool
        // clang-format on
    }
  }
  return success;
}

Result cuPointerSetAttribute(const void* value, PointerAttribute name, Pointer address) {
  const Call call;
  auto* found = mapping_at(address);
  if (found == nullptr || name != PointerAttribute::sync_memops) return invalid_value;
  if (found->second.kind == Kind::virtual_chunk) return not_supported;
  found->second.sync_memops = *static_cast<const unsigned*>(value) != 0;
  return success;
}

Result cuMemGetAddressRange_v2(Pointer* base, size_t* bytes, Pointer address) {
  const Call call;
  std::ignore = Call::context();
  const auto* found = mapping_at(address);
  if (found == nullptr) return invalid_value;
  *base = found->first;
  *bytes = found->second.bytes;
  return success;
}

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
  const Call call;
  *total = fake_cuda.capacity_bytes;
  *free = *total - used_bytes(Call::context().device);
  return success;
}

Result cuMemAlloc_v2(Pointer* address, size_t bytes) { return allocate(address, bytes, Kind::ordinary); }
Result cuMemAllocManaged(Pointer* address, size_t bytes, unsigned) {
  return allocate(address, bytes, Kind::managed);
}
Result cuMemAllocAsync(Pointer* address, size_t bytes, Stream) {
  return allocate(address, bytes, Kind::pooled);
}

Result cuMemFree_v2(Pointer address) {
  const Call call;
  wait_for_device(Call::context());
  return remove_mapping(address, {Kind::ordinary, Kind::managed, Kind::pooled});
}

Result cuMemFreeAsync(Pointer address, Stream) { return cuMemFree_v2(address); }

Result cuMemHostRegister_v2(void* /*address*/, size_t /*bytes*/, unsigned /*flags*/) {
  const Call call;
  if (Call::context().awaited_word != 0)
    misuse("deadlock: host memory was pinned while a kernel waits for data");
  return success;
}

Result cuMemAddressReserve(Pointer* address, size_t bytes, size_t, Pointer, unsigned long long) {
  const Call call;
  *address = reserve(bytes);
  return success;
}

Result cuMemAddressFree(Pointer address, size_t /*bytes*/) {
  const Call call;
  return state().reserved.erase(address) != 0 ? success : invalid_value;
}

Result cuMemCreate(Allocation* made, size_t bytes, const AllocationProperties* properties,
                   unsigned long long) {
  const Call call;
  auto physical = make_physical(bytes, properties->location.id);
  if (!physical) return out_of_memory;
  *made = pointer_to(new auto(physical));
  return success;
}

Result cuMemRelease(Allocation allocation) {
  const Call call;
  delete reinterpret_cast<std::shared_ptr<Physical>*>(allocation);
  return success;
}

Result cuMemMap(Pointer address, size_t bytes, size_t, Allocation allocation, unsigned long long) {
  const Call call;
  add_mapping(address, Kind::virtual_chunk, bytes, *reinterpret_cast<std::shared_ptr<Physical>*>(allocation));
  return success;
}

Result cuMemUnmap(Pointer address, size_t /*bytes*/) {
  const Call call;
  return remove_mapping(address, {Kind::virtual_chunk});
}

Result cuMemSetAccess(Pointer, size_t, const AccessDescription*, size_t) { return success; }

Result cuMemGetHandleForAddressRange(void* handle, Pointer address, size_t bytes, int type,
                                     unsigned long long) {
  const Call call;
  std::ignore = Call::context();
  if (type != dma_buf_handle || address % page != 0 || bytes % page != 0 ||
      !for_each_pinnable(address, bytes, [](auto&&...) {})) {
    return invalid_value;
  }
  const int fd = *static_cast<int*>(handle) = memfd_create("fake-dmabuf", MFD_CLOEXEC);
  return write(fd, &address, sizeof address) == sizeof address ? success : out_of_memory;
}

Result cuIpcGetMemHandle(IpcHandle* handle, Pointer address) {
  const Call call;
  std::ignore = Call::context();
  const auto found = state().mappings.find(address);
  if (found == state().mappings.end() || found->second.kind != Kind::ordinary) return invalid_value;
  const int fd = found->second.physical->fd;
  const Exported exported{getpid(), fd, inode_of(fd), address, found->second.bytes};
  std::memcpy(handle->bytes.data(), &exported, sizeof exported);
  return success;
}

Result cuIpcOpenMemHandle_v2(Pointer* address, IpcHandle handle, unsigned /*flags*/) {
  const Call call;
  std::ignore = Call::context();
  Exported exported{};
  std::memcpy(&exported, handle.bytes.data(), sizeof exported);
  if (exported.pid == getpid() || fake_cuda.refuses_ipc) return invalid_context;
  for (const auto& [start, other] : state().mappings) {
    if (other.owner == exported.pid && other.exported_base < exported.base + exported.bytes &&
        exported.base < other.exported_base + other.bytes) {
      return already_mapped;
    }
  }
  const int fd = open_shared(exported.pid, exported.fd);
  if (fd < 0) return invalid_value;
  auto physical = std::make_shared<Physical>(fd, rounded(exported.bytes, page));
  if (inode_of(fd) != exported.inode) return invalid_value;
  Mapping& mapping =
      add_mapping(*address = reserve(exported.bytes), Kind::imported, exported.bytes, physical);
  mapping.exported_base = exported.base;
  mapping.owner = exported.pid;
  return success;
}

Result cuIpcCloseMemHandle(Pointer address) {
  const Call call;
  std::ignore = Call::context();
  return remove_mapping(address, {Kind::imported});
}

}  // namespace pinion::cuda
