// Looks for a new connection for a session, on every path, and decides when its peer is dead or lost.
#pragma once

#include <optional>
#include <vector>

#include "link/verbs/session/link_context.h"
#include "link/verbs/session/paths.h"

namespace pinion::verbs {

class Redialler {
 public:
  Redialler(LinkContext& context, const Paths& paths) noexcept : context_(context), paths_(paths) {}
  ~Redialler() { stop(); }
  Redialler(const Redialler&) = delete;
  Redialler& operator=(const Redialler&) = delete;

  // Called at each tick and event for as long as the session needs a connection. `silent_ns` is how long the
  // old one has gone unanswered. Returns why the session must end, if it must.
  [[nodiscard]] std::optional<Failure> search(Purpose purpose, uint64_t silent_ns, uint64_t now) noexcept;
  // Dials the first path alone, until `stop`. A failure means nothing.
  void try_first_path(uint64_t now) noexcept;
  // Abandons the dials. The time that the peer has been unreachable is remembered until `forget`.
  void stop() noexcept;
  void forget() noexcept { unreachable_ns_ = searches_ = 0; }
  [[nodiscard]] bool is_searching() const noexcept { return judged_ns_ != 0; }
  [[nodiscard]] uint64_t unreachable_ns() const noexcept { return unreachable_ns_; }

  // One of its dials has ended, in success if `failure` is empty.
  void on_outcome(const Connection& dial, Failure failure) noexcept;

 private:
  // Of one path.
  struct Attempt {
    Path path;
    Connection* dial = nullptr;
    // A dial to a port where nobody listens. The peer's kernel refuses it even if the process is stopped.
    Connection* knock = nullptr;
    uint64_t dial_due_ns = 0, knock_due_ns = 0;
    uint8_t deferrals = 0;  // times that the peer has asked us to come back later
    bool answers = false;   // its node does, and its process has not gone
    bool ignored = false;   // its last dial got no answer from Pinion
    bool refused = false;   // nothing listens there
  };

  void begin(size_t path_count, uint64_t now);
  void dial_if_due(Attempt& attempt, uint64_t now);
  void on_dial_failed(Attempt& attempt, Failure failure, uint64_t now) noexcept;
  [[nodiscard]] std::optional<Failure> judge(uint64_t now) noexcept;

  LinkContext& context_;
  const Paths& paths_;
  std::vector<Attempt> attempts_;
  Purpose purpose_ = Purpose::resume;
  uint32_t searches_ = 0;  // since the session last worked
  uint64_t judged_ns_ = 0;
  uint64_t searched_ns_ = 0;  // of this search, while the process was polling
  uint64_t refused_ns_ = 0;   // when a path last turned to refusing
  uint64_t unreachable_ns_ = 0;
  Failure verdict_;   // the peer's own word that the session is over
  Failure shortage_;  // what the last dial lacked, on either side
};

}  // namespace pinion::verbs
