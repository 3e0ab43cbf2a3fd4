#include "link/verbs/session/lane.h"

#include "base/error.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

constexpr uint64_t worth_waiting_ns = 3 * second_ns;
constexpr uint64_t dial_limit_ns = 10 * second_ns;
// Breaking it fails short writes, so the adapter's own retries get their whole time first.
constexpr uint64_t rma_stall_ns = adapter_retries_ns;

}  // namespace

std::optional<Path> Lane::choose_path(const Session& session) const noexcept {
  const Path current = session.last_path();
  boost::container::static_vector<Path, max_rails> choice;
  for (const Path path : session.paths().all()) {
    if (path.peer_rail == peer_rail_ && session.paths().is_usable(path))
      choice.insert(path == current ? choice.begin() : choice.end(), path);
  }
  return choice.empty() ? std::nullopt : std::optional(choice[failures_ % choice.size()]);
}

bool Lane::connect(const Session& session) noexcept {
  const uint64_t now = now_ns();
  if (dial_ == nullptr && now >= retry_ns_) {
    try {
      if (const std::optional<Path> path = choose_path(session))
        dial_.reset(&session.paths().dial(purpose_, *path));
    } catch (const std::bad_alloc&) {
      give_up(now);
    }
    dialled_ns_ = now;
    if (dial_ != nullptr) context_.tasks.schedule(task_);
  }
  return dial_ != nullptr && !is_down_ && now < dialled_ns_ + worth_waiting_ns;
}

void Lane::on_dialled() {
  qp_ = std::make_unique<ConnectedQp>(context_, *dial_, task_);
  qp_->open(&channel_, nullptr);
  qp_->rail().note_working();
  std::ignore = dial_.release();
  if (std::exchange(is_down_, false))
    PINION_INFO("transfers to {} use {} again", channel_.peer_address.text(), qp_->rail().port.label);
}

void Lane::on_dial_failed() noexcept {
  std::ignore = dial_.release();
  give_up(now_ns());
}

void Lane::give_up(uint64_t now) noexcept {
  dial_.reset();
  is_down_ = true;
  ++failures_;
  backoff_.note_trouble(now);
  retry_ns_ = now + backoff_.wait_ns(now);
}

void Lane::mute() noexcept {
  dial_.reset();
  if (qp_) qp_->mute();
}

void Lane::end(Failure failure) noexcept {
  dial_.reset();
  if (qp_) qp_->disconnect(failure);
}

// The outcomes wait for the drain, since until then the adapter may still touch the buffers. Those of lost
// transfers also wait until the peer has a report: it is then alive, and lets no late write land after
// whatever follows.
void Lane::advance(Session* session, uint64_t now) noexcept {
  if (dial_ != nullptr && now >= dialled_ns_ + dial_limit_ns) give_up(now);
  if (!qp_) return;
  // Completions that wait in the queue would show that it is this process that has been away.
  if (qp_->is_stalled(purpose_ == Purpose::rma ? rma_stall_ns : backoff_.wait_ns(now), now) &&
      qp_->rail().cq.was_emptied())
    qp_->disconnect({FI_ETIMEDOUT, "it stopped answering"});
  if (!qp_->advance(now)) return;
  const bool has_lost = !qp_->sends().was_refused() && qp_->sends().transfers_in_flight() != 0;
  if (has_lost && session != nullptr) {
    if (!std::exchange(awaits_peer_, true))
      session->report_dropped(purpose_ == Purpose::rma ? qp_->connection().serial : 0);
    if (!session->is_up_to_date()) return;
    qp_->rail().note_break();
    session->running()->rail().note_working();
    PINION_WARN("transfers to {} broke off on {}, and go another way until that works again",
                channel_.peer_address.text(), qp_->rail().port.label);
  }
  if (!qp_->sends().was_refused()) give_up(now);
  if (!has_lost || session != nullptr) qp_->report_remaining();
  awaits_peer_ = false;
  qp_.reset();
}

}  // namespace pinion::verbs
