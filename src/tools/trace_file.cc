#include "tools/trace_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/os/file_descriptor.h"
#include "tools/files.h"

namespace pinion {
namespace {

// Eight times what the provider writes. It bounds what a damaged header can make us allocate.
constexpr uint64_t max_capacity = uint64_t{1} << 22;

TraceHeader read_header(int fd, const std::string& path) {
  const auto refuse = [&path](const std::string& reason) { throw Error(FI_EINVAL, path + " " + reason); };
  struct stat status {};
  if (fstat(fd, &status) != 0) cannot("read " + path);
  if (S_ISDIR(status.st_mode)) refuse("is a directory, not a Pinion trace");
  if (!S_ISREG(status.st_mode)) refuse("is not a regular file, so not a Pinion trace");

  TraceHeader header{};
  const ssize_t count = read_at(fd, &header, sizeof header, 0);
  if (count < 0) cannot("read " + path);
  const auto length = static_cast<size_t>(count);
  if (length == 0) refuse("is empty, not a Pinion trace");
  if (std::memcmp(&header, trace_magic.data(), std::min(length, trace_magic.size())) != 0) {
    refuse("is not a Pinion trace; FI_PINION_TRACE=PATH records one");
  }
  if (length < sizeof header) {
    refuse(fmt::format("is truncated: it holds {} of the header's {} bytes", length, sizeof header));
  }
  if (header.version == 0) refuse("holds no events: its process ended while creating it");
  if (header.version == __builtin_bswap32(trace_version))
    refuse("comes from a machine of the other byte order");
  if (header.version != trace_version) {
    refuse(fmt::format("has format version {}, and this pinion reads only version {}", header.version,
                       trace_version));
  }
  if (!std::has_single_bit(header.capacity) || header.capacity > max_capacity) {
    refuse(fmt::format("is damaged: its header claims room for {} events", header.capacity));
  }
  return header;
}

}  // namespace

TraceFile read_trace(const std::string& path) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  if (!file) cannot("read " + path);
  TraceFile trace{.path = path, .header = read_header(file.get(), path)};
  const TraceHeader& header = trace.header;
  trace.host.assign(header.host.begin(), std::ranges::find(header.host, '\0'));

  std::vector<TraceRecord> ring(std::min(header.events, header.capacity));
  const ssize_t length = read_at(file.get(), ring.data(), ring.size() * sizeof(TraceRecord), sizeof header);
  if (length < 0) cannot("read " + path);
  const size_t present = static_cast<size_t>(length) / sizeof(TraceRecord);

  trace.overwritten = header.events - ring.size();
  for (uint64_t number = trace.overwritten; number < header.events; ++number) {
    const size_t slot = number % header.capacity;
    // A file that is emptied and written again has a hole. A crash leaves at most the last record blank.
    if (slot >= present || (ring[slot].time_ns == 0 && number + 1 < header.events)) {
      ++trace.cut_off;
    } else if (ring[slot].stamp != trace_stamp(number)) {
      ++trace.half_written;
    } else {
      trace.records.push_back(ring[slot]);
    }
  }
  return trace;
}

}  // namespace pinion
