#include "prov/objects/eq.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace pinion {
namespace {

// How often a blocked reader polls while another one sleeps on the descriptors.
constexpr std::chrono::milliseconds retry_interval{10};

std::string bytes_of(const void* data, size_t length) { return {static_cast<const char*>(data), length}; }

}  // namespace

Eq::Eq(Fabric& fabric, const fi_eq_attr& attributes, void* context)
    : FidObject(context),
      fabric_(fabric),
      writable_((attributes.flags & FI_WRITE) != 0),
      wait_object_(attributes.wait_obj) {
  static fi_ops_eq table{.size = sizeof(fi_ops_eq),
                         .read = Shim<&Eq::read>::call,
                         .readerr = Shim<&Eq::read_error>::call,
                         .write = Shim<&Eq::write>::call,
                         .sread = BlockingShim<&Eq::wait>::call,
                         .strerror = describe_error};
  require((attributes.flags & ~(FI_WRITE | FI_AFFINITY)) == 0, FI_EBADFLAGS, "unknown event queue flags");
  ops = &table;
  wait_object_.add(bell_.fd());
}

void Eq::attach(ProgressSource& source, GroupLock& lock) {
  const Guard guard(sources_lock_);
  if (const auto entry = std::ranges::find(sources_, &source, &Source::source); entry != sources_.end()) {
    ++entry->attachments;
    return;
  }
  const Guard source_guard(lock);
  wait_object_.add(source);
  sources_.push_back({&source, &lock, {&bell_}});
  bell_.ring();
}

void Eq::detach(ProgressSource& source) {
  const Guard guard(sources_lock_);
  const auto entry = std::ranges::find(sources_, &source, &Source::source);
  if (entry == sources_.end() || --entry->attachments != 0) return;
  const Guard source_guard(*entry->lock);
  wait_object_.remove(source);
  sources_.erase(entry);
  bell_.ring();  // a sleeper would hold the source's descriptor open
}

void Eq::enqueue(Event event) {
  const std::lock_guard guard(events_mutex_);
  events_.push_back(std::move(event));
  bell_.ring();
}

void Eq::push(uint32_t type, const fi_eq_entry& entry) {
  enqueue({type, nullptr, bytes_of(&entry, sizeof entry), sizeof entry});
}

void Eq::push_connection(uint32_t type, struct fid& subject, InfoPtr info, std::string_view data) {
  const std::array<const void*, 2> entry{&subject, info.get()};
  static_assert(sizeof entry == sizeof(fi_eq_cm_entry));
  enqueue({type, &subject, bytes_of(&entry, sizeof entry).append(data), sizeof entry, std::move(info)});
}

void Eq::push_error(const fi_eq_err_entry& entry, std::string_view data) {
  enqueue({.endpoint = entry.fid->fclass == FI_CLASS_EP ? entry.fid : nullptr,
           .bytes = std::string(data),
           .error = entry});
}

void Eq::forget(const struct fid& endpoint) {
  const std::lock_guard guard(events_mutex_);
  events_.remove_if([&](const Event& event) { return event.endpoint == &endpoint; });
}

void Eq::progress() {
  const Guard guard(sources_lock_);
  for (const Source& entry : sources_) {
    const Guard source_guard(*entry.lock);
    entry.source->progress();
  }
}

bool Eq::empty() {
  const std::lock_guard guard(events_mutex_);
  return events_.empty();
}

ssize_t Eq::read(uint32_t* type, void* buffer, size_t length, uint64_t flags) {
  if ((flags & ~FI_PEEK) != 0) return -FI_EBADFLAGS;
  progress();
  const std::lock_guard guard(events_mutex_);
  if (events_.empty()) return -FI_EAGAIN;
  Event& event = events_.front();
  if (event.error) return -FI_EAVAIL;
  if (type == nullptr || buffer == nullptr) return -FI_EINVAL;
  if (length < event.least_bytes) return -FI_ETOOSMALL;
  length = std::min(length, event.bytes.size());
  *type = event.type;
  std::memcpy(buffer, event.bytes.data(), length);
  if ((flags & FI_PEEK) == 0) {
    std::ignore = event.info.release();
    events_.pop_front();
  }
  return static_cast<ssize_t>(length);
}

ssize_t Eq::read_error(fi_eq_err_entry* entry, uint64_t flags) {
  if (entry == nullptr) return -FI_EINVAL;
  const std::lock_guard guard(events_mutex_);
  if (events_.empty()) return -FI_EAGAIN;
  const Event& event = events_.front();
  if (!event.error) return -FI_EAGAIN;
  std::memcpy(entry, &*event.error, offsetof(fi_eq_err_entry, err_data));
  error_data_.hand_over(*fabric_, event.bytes, *entry);
  if ((flags & FI_PEEK) == 0) events_.pop_front();
  return sizeof *entry;
}

ssize_t Eq::write(uint32_t type, const void* buffer, size_t length, uint64_t /*flags*/) {
  require(writable_, FI_EINVAL, "the event queue was not opened with FI_WRITE");
  if (buffer == nullptr) return -FI_EINVAL;
  enqueue({type, nullptr, bytes_of(buffer, length), length});
  return static_cast<ssize_t>(length);
}

int Eq::try_wait() {
  if (!wait_object_.has_descriptor()) return -FI_EINVAL;
  progress();
  const Guard guard(sources_lock_);
  bell_.clear();
  for (Source& entry : sources_) {
    const Guard source_guard(*entry.lock);
    if (!arm(*entry.source, *entry.lock, entry.request)) return -FI_EAGAIN;
  }
  return empty() ? 0 : -FI_EAGAIN;
}

void Eq::sleep(BlockingCall& call) {
  // Only one thread can sleep on the bell. That is enough, since any reader may take any event.
  const std::unique_lock sole(sleep_mutex_, std::try_to_lock);
  if (!sole) return call.sleep({}, retry_interval);
  std::vector<pollfd> descriptors{{.fd = bell_.fd(), .events = POLLIN}};
  bool all_armed = true;
  {
    const Guard guard(sources_lock_);
    bell_.clear();
    for (Source& entry : sources_) {
      // Where another thread polls, it will push the events, and arming would slow each of its messages.
      if (entry.source->attendance().take_poll(Attendance::event_queue)) {
        all_armed = false;
        continue;
      }
      const Guard source_guard(*entry.lock);
      descriptors.push_back({.fd = entry.source->wait_fd(), .events = POLLIN});
      if (!arm(*entry.source, *entry.lock, entry.request)) return;
    }
  }
  if (empty()) call.sleep(descriptors, all_armed ? std::nullopt : std::optional(background_nap));
}

ssize_t Eq::wait(uint32_t* type, void* buffer, size_t length, int timeout_ms, uint64_t flags) {
  if (!wait_object_.can_block()) return -FI_ENOSYS;
  for (BlockingCall call(timeout_ms);; call.check_signals()) {
    const ssize_t result = read(type, buffer, length, flags);
    if (result != -FI_EAGAIN || call.timed_out() || call.interrupted()) return result;
    sleep(call);
  }
}

}  // namespace pinion
