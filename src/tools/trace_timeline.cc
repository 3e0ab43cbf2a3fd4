// A trace as a timeline: a slice for each state of each request, marks for the cache, and a curve of the
// bytes registered.
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <cerrno>
#include <unordered_map>

#include "base/error.h"
#include "base/os/file_descriptor.h"
#include "tools/files.h"
#include "tools/json.h"
#include "tools/trace_file.h"

namespace pinion {
namespace {

FileDescriptor create(const std::string& path) {
  // A slip of the shell, such as `--perfetto *.trace`, must not cost a trace.
  struct stat status {};
  if (stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
      read_text(path).starts_with({trace_magic.data(), trace_magic.size()})) {
    throw Error(EEXIST, path + " is a Pinion trace, and the timeline would overwrite it");
  }
  FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file) cannot("write " + path);
  return file;
}

// Streams its events, as a whole ring of them would take a gigabyte as a JSON tree.
class Timeline {
 public:
  Timeline(const TraceFile& trace, const std::string& path)
      : trace_(trace), path_(path), file_(create(path)) {
    pending_ =
        fmt::format(R"({{"traceEvents":[{{"ph":"M","pid":{},"name":"process_name","args":{{"name":{}}}}})",
                    trace.header.pid, json_string("pinion on " + trace.host));
  }

  void add(const TraceRecord& record) {
    now_ns_ = trace_.ns_since_start(record);
    if (record.event == TraceEvent::request) {
      add_request(record);
    } else if (record.event == TraceEvent::cancel) {
      event('i', name_of(record.event), R"("cat":"request","s":"t")");
    } else {
      add_cache_event(record);
    }
    if (pending_.size() > 65536) flush();
  }

  void finish() {
    for (const auto& [id, last] : open_requests_) slice('e', last);
    pending_ += "\n]}\n";
    flush();
  }

 private:
  void event(char phase, const std::string& name, const std::string& rest) {
    pending_ += fmt::format(
        ",\n"
        R"({{"ph":"{0}","pid":{1},"tid":{1},"ts":{2}.{3:03},"name":"{4}",{5}}})",
        phase, trace_.header.pid, now_ns_ / 1000, now_ns_ % 1000, name, rest);
  }

  void slice(char phase, const TraceRecord& record) {
    event(phase, fmt::format("{} {}", name_of(kind_of(record)), name_of(state_of(record))),
          fmt::format(R"("cat":"request","id2":{{"local":"{:#x}"}},"args":{{"bytes":{}}})", record.subject,
                      record.amount));
  }

  void add_request(const TraceRecord& record) {
    if (const auto previous = open_requests_.extract(record.subject)) slice('e', previous.mapped());
    if (is_final(state_of(record))) {
      slice('n', record);
    } else {
      slice('b', record);
      open_requests_[record.subject] = record;
    }
  }

  void add_cache_event(const TraceRecord& record) {
    std::string name = name_of(record.event);
    if (record.event == TraceEvent::miss)
      name += std::string(" ") + name_of(static_cast<MissReason>(record.detail));
    if (record.event == TraceEvent::pin_failure) {
      name += std::string(" ") + name_of(static_cast<PinFailure>(record.detail));
    }
    event('i', name,
          fmt::format(R"("cat":"cache","s":"t","args":{{"address":"{:#x}","bytes":{}}})", record.subject,
                      record.amount));
    if (record.event == TraceEvent::registration) {
      registered_bytes_ += record.amount;
    } else if (record.event == TraceEvent::deregistration) {
      registered_bytes_ -= std::min(registered_bytes_, record.amount);
    } else {
      return;
    }
    event('C', "registered", fmt::format(R"("args":{{"bytes":{}}})", registered_bytes_));
  }

  void flush() {
    if (!write_all(file_.get(), pending_)) cannot("write " + path_);
    pending_.clear();
  }

  const TraceFile& trace_;
  const std::string& path_;
  FileDescriptor file_;
  std::string pending_;
  uint64_t now_ns_ = 0;
  uint64_t registered_bytes_ = 0;
  std::unordered_map<uint64_t, TraceRecord> open_requests_;
};

}  // namespace

void export_timeline(const TraceFile& trace, const std::string& path) {
  Timeline timeline(trace, path);
  for (const TraceRecord& record : trace.records) timeline.add(record);
  timeline.finish();
}

}  // namespace pinion
