// The first process's part in a run: it admits the members, orders the tests and collects their outcomes.
#pragma once

#include <map>

#include "tools/check/messages.h"
#include "tools/check/schedule.h"

namespace pinion::check {

class Coordinator {
 public:
  // `run` says how many members to expect, and receives the results.
  Coordinator(Run& run, uint64_t deadline_ns);

  // For a member that this process started itself.
  void add(Member member, Connection connection);
  // Until all have come, or until `until_ns`. Only those that know `key` are let in. Members that were
  // started by hand have no ranks, and are numbered as they come.
  void admit(FileDescriptor listener, const std::string& key, bool by_hand, uint64_t until_ns);
  // Until all are done, or until the deadline.
  void run_tests(uint32_t pairs_per_node, uint64_t timeout_ns);
  void dismiss(bool passed, const std::string& verdict);

 private:
  struct Running {
    Schedule::Turn turn;
    uint64_t limit_ns;
    bool stopping = false;
    std::array<std::optional<Outcome>, 2> outcomes;
  };
  struct Seat {
    Member member;
    Connection connection;
  };

  void consider(Connection& caller, const Message& message, const std::string& key, bool by_hand);
  void start(const Schedule::Turn& turn, uint64_t timeout_ns);
  void read_from(uint32_t member);
  void stop(Running& running);
  void check_limit(Running& running);
  void show_progress(const std::string& text, bool last = false);
  [[nodiscard]] uint32_t member_on(const Running& running, size_t side) const;

  Run& run_;
  uint64_t deadline_ns_;
  std::map<uint32_t, Seat> seats_;       // by rank, until the tests start
  std::vector<Connection> connections_;  // by index of Run::members
  std::map<size_t, Running> running_;    // by test
  std::map<uint32_t, size_t> test_of_;   // by member
  uint64_t next_progress_ns_;
  bool progress_shown_ = false;
};

}  // namespace pinion::check
