// The steps of a read: offering a share, pulling, and taking the share back.
#include "link/local/bulk_copy.h"

#include <algorithm>
#include <cerrno>

#include "base/os/compat.h"
#include "base/os/system.h"
#include "link/local/doorbell.h"
#include "link/local/exposure_table.h"
#include "observe/log.h"

namespace pinion::local {
namespace {

constexpr size_t page_bytes = 4096;
constexpr size_t min_shared_bytes = size_t{16} << 10;
// Bounds the time spent in one call, and the wait for a pusher whose claim is revoked.
constexpr size_t max_read_bytes = size_t{2} << 20;
// To a peer that has stopped taking them.
constexpr uint32_t reads_between_offers = 4;
constexpr uint64_t revoke_warning_ns = 10 * second_ns;

bool is_denial(int error) noexcept { return error == EPERM || error == EACCES || error == ENOSYS; }

bool change_state(PushJob& job, PushState from, PushState to) noexcept {
  return job.state.compare_exchange_strong(from, to);
}

}  // namespace

ssize_t BulkReader::start(void* into, size_t length, RemoteBuffer from, uint64_t token) noexcept {
  if (denied_ != 0) return -denied_;
  if (reads_.size() == reads_.capacity()) return -FI_EAGAIN;
  length = std::min(length, max_read_bytes);
  Share own{static_cast<std::byte*>(into), length, from};
  Read read{.token = token, .error = key_error(own)};
  if (read.error == 0) {
    read.job = length >= min_shared_bytes && expects_help() ? free_job() : nullptr;
    if (read.job != nullptr) {
      // On a page boundary of the source, so that the two sides share no page and no cache line of it.
      own.length = (length / 2) - ((from.address + (length / 2)) % page_bytes);
      read.pushed = {own.into + own.length, length - own.length, {from.address + own.length, from.key}};
      offer(read);
    }
    int error = pull(own);
    if (error == 0 && read.job != nullptr && change_state(*read.job, PushState::offered, PushState::idle)) {
      read.job = nullptr;
      error = pull(read.pushed);
    } else if (read.job != nullptr) {
      unhelped_reads_ = 0;
    }
    read.error = key_error(own);
    if (error != 0) revoke(read);
    if (error != 0 && read.error == 0) return give_up(error);
  }
  reads_.push_back(read);
  return static_cast<ssize_t>(length);
}

bool BulkReader::has_result() const noexcept {
  if (reads_.empty()) return false;
  return reads_.front().job == nullptr || reads_.front().job->state.load() != PushState::claimed;
}

std::optional<BulkReader::Result> BulkReader::take_result() noexcept {
  if (reads_.empty()) return std::nullopt;
  Read& read = reads_.front();
  settle(read);
  if (read.job != nullptr) return std::nullopt;
  const Result result{read.token, read.error};
  reads_.erase(reads_.begin());
  return result;
}

void BulkReader::rescue_stalled() noexcept {
  for (Read& read : reads_) {
    settle(read);
    if (read.job != nullptr && std::exchange(read.overdue, true) && disarm(*read.job)) take_over(read);
  }
}

void BulkReader::cancel(uint64_t token) noexcept {
  for (Read& read : reads_) {
    if (read.token == token) revoke(read);
  }
  const auto cancelled = std::ranges::remove(reads_, token, &Read::token);
  reads_.erase(cancelled.begin(), cancelled.end());
}

void BulkReader::cancel_all() noexcept {
  for (Read& read : reads_) revoke(read);
  reads_.clear();
}

int BulkReader::pull(const Share& share) noexcept {
  const int error = connection_.process.read(share.into, share.from.address, share.length);
  full_fence();  // the key is checked after the copy
  return error;
}

int BulkReader::key_error(const Share& share) const noexcept {
  if (is_exposed(*connection_.peer_endpoint, share.from, share.length, connection_.peer_slot)) return 0;
  return connection_.peer_side().flags.closed.load() != 0 ? FI_ECONNRESET : FI_EACCES;
}

ssize_t BulkReader::give_up(int error) noexcept {
  if (is_denial(error)) {
    denied_ = error;
    connection_.own_side().flags.cannot_attach.store(1);
    PINION_INFO(
        "may not read the memory of process {} ({}), so large messages from it are copied twice; "
        "kernel.yama.ptrace_scope, seccomp or a PID namespace is the usual cause",
        connection_.process.pid(), error_text(error));
  }
  return -error;
}

// An offer that is not taken costs a second system call. A peer that computes, or shares our core, takes
// none.
bool BulkReader::expects_help() noexcept {
  const uint32_t unhelped = unhelped_reads_++;
  return unhelped < 2 || unhelped % reads_between_offers == 0;
}

// A job that a disarmed pusher still claims is not reused: the pusher would write through its new target.
PushJob* BulkReader::free_job() noexcept {
  if (connection_.peer_side().flags.cannot_attach.load(std::memory_order_relaxed) != 0) return nullptr;
  if (!can_disarm_) can_disarm_ = connection_.process.threads_are_visible(connection_.peer_own_pid);
  if (!*can_disarm_) return nullptr;
  for (Read& read : reads_) settle(read);
  for (PushJob& job : connection_.own_side().jobs) {
    const bool in_use = std::ranges::find(reads_, &job, &Read::job) != reads_.end();
    if (!in_use && job.state.load() != PushState::claimed) return &job;
  }
  return nullptr;
}

void BulkReader::offer(Read& read) noexcept {
  PushJob& job = *read.job;
  job.key.store(read.pushed.from.key, std::memory_order_relaxed);
  job.source.store(read.pushed.from.address, std::memory_order_relaxed);
  job.target.store(reinterpret_cast<uintptr_t>(read.pushed.into), std::memory_order_relaxed);
  job.length.store(read.pushed.length, std::memory_order_relaxed);
  job.state.store(PushState::offered, std::memory_order_release);
  // A sleeper is left asleep: it would come too late.
  if (connection_.peer_side().flags.polling.load(std::memory_order_relaxed) == 0) {
    ring_doorbell(connection_.peer_endpoint->doorbell, connection_.peer_slot);
  }
}

void BulkReader::settle(Read& read) noexcept {
  if (read.job == nullptr) return;
  const PushState state = read.job->state.load();
  if (state == PushState::done) {
    read.job = nullptr;
  } else if (state != PushState::claimed) {
    take_over(read);
  }
}

void BulkReader::take_over(Read& read) noexcept {
  read.job = nullptr;
  if (read.error != 0) return;
  const int error = pull(read.pushed);
  read.error = key_error(read.pushed);
  if (read.error == 0 && error != 0) read.error = error == ESRCH ? FI_ECONNRESET : FI_EIO;
}

// True once no byte can land any more. Only a system call that began before the length was cleared can still
// write, and a thread that is seen outside it afterwards has none.
bool BulkReader::disarm(PushJob& job) const noexcept {
  job.length.store(0);
  full_fence();  // before the kernel looks at the thread for us
  return change_state(job, PushState::offered, PushState::idle) || job.state.load() != PushState::claimed ||
         !connection_.process.may_be_writing(job.thread.load());
}

// There is no deadline: a pusher that is stuck in a page fault would write into the buffer after we had given
// it back. The same fault would hold up our own copy.
void BulkReader::revoke(Read& read) noexcept {
  PushJob* job = std::exchange(read.job, nullptr);
  if (job == nullptr) return;
  uint64_t warning_due_ns = now_ns() + revoke_warning_ns;
  while (!disarm(*job)) {
    if (now_ns() > warning_due_ns) {
      PINION_WARN("process {} has been stuck for {} s in a copy into this process, which waits for it",
                  connection_.process.pid(), revoke_warning_ns / second_ns);
      warning_due_ns = UINT64_MAX;
    }
    pause_briefly();
  }
}

bool push_offered(Connection& connection, const EndpointMemory& own_memory) noexcept {
  bool claimed = false;
  for (PushJob& job : connection.peer_side().jobs) {
    if (job.state.load(std::memory_order_relaxed) != PushState::offered) continue;
    job.thread.store(gettid(), std::memory_order_relaxed);
    if (!change_state(job, PushState::offered, PushState::claimed)) continue;
    claimed = true;
    const RemoteBuffer from{job.source.load(), job.key.load()};
    const size_t length = job.length.load();
    int error = FI_EINVAL;
    if (length != 0 && length <= max_read_bytes && is_exposed(own_memory, from, length, connection.slot)) {
      error = connection.process.write(reinterpret_cast<const iovec*>(&job.target), from.address, length);
    }
    if (is_denial(error)) connection.own_side().flags.cannot_attach.store(1);
    job.state.store(error == 0 ? PushState::done : PushState::failed, std::memory_order_release);
  }
  return claimed;
}

}  // namespace pinion::local
