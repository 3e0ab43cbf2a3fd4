// Asks /proc and the kernel about the process's mappings.
#include "memory/mappings.h"

#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <tuple>

#include "base/os/compat.h"

namespace pinion {
namespace {

// /proc/self/maps is empty once the main thread has exited.
constexpr const char* maps_path = "/proc/thread-self/maps";

// The argument of PROCMAP_QUERY, which older kernel headers lack.
struct MappingQuery {
  uint64_t size, query_flags, query_address;
  uint64_t start, end, flags, page_size, offset, inode;
  uint32_t device_major, device_minor, name_size, build_id_size;
  uint64_t name_address, build_id_address;
};
constexpr unsigned long query_request = _IOWR('f', 17, MappingQuery);
constexpr uint64_t query_protection = 0x07;  // the same bits as PROT_READ, PROT_WRITE and PROT_EXEC
constexpr uint64_t query_shared = 0x08;
constexpr uint64_t query_covering_or_next = 0x10;

Mapping classify(Range range, int protection, bool shared, uint64_t inode, std::string_view name) noexcept {
  const bool plain = name.empty() || name == "[heap]" || name == "[stack]" || name.starts_with("[anon:");
  const bool anonymous = (inode == 0 && plain) || name == "/anon_hugepage (deleted)";
  return {range, anonymous && !shared, name == "[heap]", shared, protection};
}

}  // namespace

MappingReader::MappingReader() noexcept : maps_(maps_path) {}

std::optional<Mapping> MappingReader::at_or_after(uintptr_t address) noexcept {
  if (can_query_) {
    std::array<char, PATH_MAX> name;
    name[0] = '\0';
    MappingQuery query{.size = sizeof query,
                       .query_flags = query_covering_or_next,
                       .query_address = address,
                       .name_size = name.size(),
                       .name_address = reinterpret_cast<uintptr_t>(name.data())};
    if (ioctl(maps_.fd(), query_request, &query) == 0)
      return classify({query.start, query.end}, static_cast<int>(query.flags & query_protection),
                      (query.flags & query_shared) != 0, query.inode, name.data());
    if (errno == ENOENT) return std::nullopt;
    can_query_ = false;
  }
  return scan_to(address);
}

std::optional<Mapping> MappingReader::scan_to(uintptr_t address) noexcept {
  while (std::optional<std::string_view> line = maps_.next_line()) {
    const std::string_view bounds = take_word(*line);
    const Range range{leading_number(bounds, 16), leading_number(bounds.substr(bounds.find('-') + 1), 16)};
    if (range.end <= address) continue;
    const std::string_view mode = take_word(*line);
    const auto if_mode = [mode](char letter, int bit) { return mode.find(letter) != mode.npos ? bit : 0; };
    const int protection = if_mode('r', PROT_READ) | if_mode('w', PROT_WRITE) | if_mode('x', PROT_EXEC);
    take_word(*line);  // offset
    take_word(*line);  // device
    const uint64_t inode = leading_number(take_word(*line));
    return classify(range, protection, !mode.ends_with('p'), inode, *line);
  }
  return std::nullopt;
}

bool is_file_mapping(Range bounds) noexcept {
  std::array<char, 64> path{};
  std::ignore = std::snprintf(path.data(), path.size(), "/proc/self/map_files/%" PRIxPTR "-%" PRIxPTR,
                              bounds.start, bounds.end);
  // Not lstat, which answers from the directory cache for any mapping with these bounds.
  char target = 0;
  return readlink(path.data(), &target, 1) > 0;
}

// Not msync(), which is a cancellation point.
bool is_mapped(Range pages) noexcept {
  return syscall(SYS_msync, pages.start, pages.size(), MS_ASYNC) == 0 || errno != ENOMEM;
}

bool is_accessible(Range pages, bool for_writing) noexcept {
  const int advice = for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  const auto faults_in = [advice](Range part) {
    // Kernels before 5.14 refuse the advice itself, whatever the range.
    return syscall(SYS_madvise, part.start, part.size(), advice) == 0 ||
           syscall(SYS_madvise, part.start, 0L, advice) != 0;
  };
  constexpr size_t cheaper_than_reading_maps = size_t{4} << 20;
  if (pages.size() <= cheaper_than_reading_maps) return faults_in(pages);
  // The last page of a mapping has the rights of all, and is the first to lie beyond the end of a file.
  MappingReader mappings;
  for (uintptr_t end = pages.start; end < pages.end;) {
    const std::optional<Mapping> mapping = mappings.at_or_after(end);
    end = mapping ? std::min(mapping->range.end, pages.end) : pages.end;
    if (!faults_in({end - page_bytes(), end})) return false;
  }
  return true;
}

bool is_usable(Range pages, bool for_writing) noexcept {
  constexpr size_t short_bytes = size_t{4} << 20;
  const int advice = for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  return (pages.size() <= short_bytes && syscall(SYS_madvise, pages.start, pages.size(), advice) == 0) ||
         (is_mapped(pages) && is_accessible(pages, for_writing));
}

size_t count_mappings() noexcept {
  ProcFile maps(maps_path);
  size_t count = 0;
  while (maps.next_line()) ++count;
  return count;
}

size_t max_mappings() noexcept { return read_proc_number("/proc/sys/vm/max_map_count").value_or(65530); }

}  // namespace pinion
