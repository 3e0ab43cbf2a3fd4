#include "link/verbs/session/session.h"

#include <algorithm>

#include "base/error.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

constexpr uint64_t probe_interval_ns = 500 * millisecond_ns;
constexpr uint64_t warning_ns = 5 * second_ns;

constexpr Failure replaced{FI_ECONNRESET, "it was replaced"};

}  // namespace

Session::Session(LinkContext& context, Connection& first, Task& task)
    : context_(context),
      task_(task),
      first_(first),
      last_path_(first.path()),
      paths_(context.connector, first),
      redialler_(context, paths_) {
  current_ = &qps_.emplace_back(context, first, task);
  current_rank_ = rank_of(*current_);
  first.outlives_qp = true;
}

Session::~Session() {
  redialler_.stop();
  qps_.clear();
  context_.connector.release(first_);
}

bool Session::is_confirmed() const noexcept {
  return confirmed_ || std::ranges::any_of(qps_, &ConnectedQp::is_established);
}

bool Session::should_open() const noexcept {
  if (opened_ || context_.is_closing() || !is_confirmed()) return false;
  return first_.dialled || std::ranges::any_of(qps_, [](const ConnectedQp& qp) {
           return qp.is_established() && (qp.is_live() || qp.holds_packets());
         });
}

void Session::open(Channel& channel) noexcept {
  opened_ = true;
  channel_ = &channel;
  report_due_ = context_.rails.size() > 1;
  if (current_ != nullptr) current_->open(&channel, this);
  send_what_is_due();
}

void Session::deliver_held() noexcept {
  if (current_ != nullptr) current_->deliver_held();
}

void Session::mute() noexcept {
  channel_ = nullptr;
  for (ConnectedQp& qp : qps_) qp.mute();
}

size_t Session::unacknowledged_packets() const noexcept {
  if (ended_) return 0;
  return replay_.unacknowledged() + (current_ != nullptr ? current_->sends().unacknowledged_packets() : 0);
}

void Session::probe(uint64_t now) noexcept {
  if (current_ == nullptr || now < next_probe_ns_) return;
  next_probe_ns_ = now + probe_interval_ns;
  current_->sends().probe();
}

void Session::report_dropped(uint32_t serial) noexcept {
  if (serial != 0) dropped_rma_ = serial;
  report_due_ = true;
  ready_ = nullptr;  // what is repeated as packets must come after it
  context_.tasks.schedule(task_);
}

bool Session::is_up_to_date() const noexcept {
  return running() != nullptr && !report_due_ && current_->sends().reports_in_flight() == 0;
}

void Session::on_dial_failed(const Connection& dial, Failure failure) noexcept {
  redialler_.on_outcome(dial, failure);
}

void Session::adopt(Connection& connection) {
  ConnectedQp& qp = qps_.emplace_back(context_, connection, task_);
  redialler_.on_outcome(connection, {});
  if (ended_) qp.disconnect(failure_);
}

void Session::end(Failure failure) noexcept {
  if (std::exchange(ended_, true)) return;
  failure_ = failure;
  ready_ = nullptr;
  redialler_.stop();
  // First, so that the redial which the disconnection prompts is refused.
  context_.connector.end_session(first_);
  for (ConnectedQp& qp : qps_) qp.disconnect(failure);
  context_.tasks.schedule(task_);
}

void Session::on_report(const std::optional<Report>& report) noexcept {
  if (!report) return end({EPROTO, "it sent a report that breaks the protocol"});
  if (!try_allocating([&] { paths_.learn({report->rails.data(), report->rails.size()}); }))
    PINION_INFO("no memory to remember the rails of {}", first_.peer.text());
  if (report->dropped_rma != 0) context_.connector.stop_serving_rma(first_, report->dropped_rma);
  if (std::exchange(awaits_count_, false) && !ended_) resume(report->received);
}

void Session::resume(uint32_t received) noexcept {
  const std::optional<uint32_t> confirmed = replay_.skip_to(received);
  if (!confirmed) return end({FI_EIO, "its adapter failed and lost packets that it had acknowledged"});
  note_resumption();
  // At once, since the packets behind this report may call for answers.
  send_what_is_due();
  context_.tasks.schedule(task_);
  if (*confirmed != 0 && channel_ != nullptr) context_.listener->on_confirmed(*channel_, *confirmed);
}

void Session::note_resumption() noexcept {
  const uint64_t now = now_ns();
  const Path home = paths_.all().front();
  const Path to = current_->connection().path();
  const Path from = std::exchange(last_path_, to);
  const bool by_choice = current_->connection().purpose == Purpose::replace;
  Rail& old_rail = context_.rails[from.rail];
  Rail& rail = context_.rails[to.rail];
  if (from == home && to != home) departures_.note_trouble(now);
  return_due_ns_ = now + departures_.wait_ns(now);
  const bool has_returned = by_choice && from != home && to == home;
  if (!has_returned) old_rail.note_break();
  // It may only have been slow, and a long read must get to its end.
  if (by_choice && from == to) stalls_.note_trouble(now);
  rail.note_working();
  rail.note_resumption();
  const std::string peer = first_.peer.text();
  if (has_returned) {
    PINION_WARN("the connection to {} is back on {}", peer, rail.port.label);
  } else if (by_choice && from == to && !warned_) {
    // Congestion alone can do this.
    PINION_INFO("the connection to {} on {} had stalled, and was replaced", peer, rail.port.label);
  } else {
    PINION_WARN("the connection to {} broke on {}, and has resumed on {} with no message lost", peer,
                old_rail.port.label, rail.port.label);
  }
  warned_ = false;
}

// Both sides know both serials of a connection, so they order connections alike without talking.
uint32_t Session::rank_of(const ConnectedQp& qp) const noexcept {
  return first_.dialled ? qp.connection().serial : qp.connection().remote.serial;
}

// The latest connection wins, which settles crossed redials.
ConnectedQp* Session::successor() noexcept {
  ConnectedQp* best = nullptr;
  for (ConnectedQp& qp : qps_) {
    if (qp.is_live() && qp.is_established() &&
        is_later(rank_of(qp), best != nullptr ? rank_of(*best) : current_rank_))
      best = &qp;
  }
  return best;
}

void Session::take_up(ConnectedQp& qp) noexcept {
  current_ = &qp;
  current_rank_ = rank_of(qp);
  awaits_count_ = report_due_ = true;
  paths_.note_connected(qp.connection().path());
  qp.open(channel_, this);
  qp.deliver_held();
}

// It has been drained, so nothing more can arrive on it, and the count is final.
void Session::retire_current() noexcept {
  ConnectedQp& qp = *std::exchange(current_, nullptr);
  ready_ = nullptr;
  unproven_.reset();
  received_ += qp.received();
  if (!ended_ && !try_allocating([&] { replay_.take_from(qp.sends()); }))
    end({FI_ENOMEM, "there was no memory for the packets to be sent again"});
  if (!ended_) qp.report_remaining();
  qps_.remove_if([&qp](const ConnectedQp& other) { return &other == &qp; });
}

bool Session::post_report() noexcept {
  Report report{received_ + current_->received(), dropped_rma_};
  for (const Rail& rail : context_.rails) report.rails.push_back(rail.name);
  std::array<std::byte, Report::max_bytes> data{};
  return current_->sends().post_report(std::span(data).first(encode(report, data)));
}

void Session::send_what_is_due() noexcept {
  if (!opened_ || ready_ != nullptr || current_ == nullptr || !current_->is_live()) return;
  SendQueue& sends = current_->sends();
  current_->schedule_at_completions(true);
  report_due_ = report_due_ && !post_report();
  if (report_due_ || awaits_count_ || !replay_.resend(sends)) return;
  current_->schedule_at_completions(false);
  ready_ = &sends;
  if (redialler_.unreachable_ns() == 0) return;
  sends.signal_tail();
  unproven_ = sends.last_request();
}

bool Session::wants_first_path() const noexcept {
  const Path home = paths_.all().front();
  return first_.dialled && channel_ != nullptr && last_path_ != home && paths_.is_usable(home);
}

void Session::search(Purpose purpose, uint64_t silent_ns, uint64_t now) noexcept {
  if (const std::optional<Failure> failure = redialler_.search(purpose, silent_ns, now)) return end(*failure);
  if (redialler_.unreachable_ns() >= warning_ns && !std::exchange(warned_, true)) {
    PINION_WARN("{} has been unreachable for {} s; its operations wait until FI_PINION_PEER_TIMEOUT",
                first_.peer.text(), warning_ns / second_ns);
  }
}

// A queue pair that is silent may only be waiting for a stopped peer to post receive buffers. So it is kept
// until the peer has accepted another.
void Session::watch(uint64_t now) noexcept {
  if (successor() != nullptr) return redialler_.stop();
  const uint64_t silent_ns = current_ != nullptr ? current_->sends().silent_ns(now) : 0;
  if (current_ == nullptr || !current_->is_live()) {
    if (!confirmed_) return end(failure_);
    if (opened_ && channel_ == nullptr && unacknowledged_packets() == 0) return end({});
    // A goodbye may be among the completions, and thousands of peers may be parting at once.
    if (current_ != nullptr && !redialler_.is_searching() && current_->rail().cq.has_waiting()) return;
    return search(Purpose::resume, std::min(silent_ns, adapter_retries_ns), now);
  }
  const uint64_t patience_ns =
      std::min(stalls_.wait_ns(now), std::max(context_.settings.peer_timeout_ns / 2, second_ns));
  if (current_->is_stalled(patience_ns, now)) {
    // Completions that wait in the queue may show that it is this process that has been away.
    if (redialler_.is_searching() || current_->rail().cq.was_emptied())
      search(Purpose::replace, patience_ns, now);
    return;
  }
  if (awaits_count_) probe(now);
  // A path that carries handshakes and nothing else must not keep the session alive.
  if (ready_ != nullptr && (!unproven_ || ready_->has_succeeded(*unproven_))) {
    unproven_.reset();
    redialler_.forget();
  }
  if (ready_ != nullptr && wants_first_path() && now >= return_due_ns_) return redialler_.try_first_path(now);
  redialler_.stop();
}

bool Session::advance(uint64_t now) noexcept {
  confirmed_ = is_confirmed();
  for (ConnectedQp& qp : qps_) {
    if (&qp != current_ && !is_later(rank_of(qp), current_rank_)) qp.disconnect(replaced);
  }
  qps_.remove_if([&](ConnectedQp& qp) { return &qp != current_ && qp.advance(now); });
  if (current_ != nullptr) {
    if (opened_ && successor() != nullptr) current_->disconnect(replaced);
    const bool drained = current_->advance(now);
    if (!current_->is_live()) {
      ready_ = nullptr;
      if (!ended_) failure_ = current_->failure();
    }
    if (drained && !should_open()) retire_current();
  }
  if (ended_) return qps_.empty() && !should_open();
  if (ConnectedQp* next = opened_ && current_ == nullptr ? successor() : nullptr) take_up(*next);
  send_what_is_due();
  if (!ended_) watch(now);
  return false;
}

bool Session::needs_tick() const noexcept {
  return ready_ == nullptr || qps_.size() != 1 || unproven_ || redialler_.is_searching() ||
         wants_first_path();
}

}  // namespace pinion::verbs
