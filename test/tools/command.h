// Runs the built `pinion` as a user would.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "api/harness/job.h"
#include "base/os/file_descriptor.h"

namespace pinion::test {

struct Launch {
  Environment settings;
  std::function<void()> prepare;  // runs in the child, just before the command
};

struct Result {
  int status = -1;
  std::string out;
  std::string err;
};

class Command {
 public:
  explicit Command(std::vector<std::string> arguments, const Launch& launch = {});
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  ~Command();

  [[nodiscard]] std::string out_so_far() const;
  [[nodiscard]] std::string err_so_far() const;
  Result wait();

 private:
  FileDescriptor out_, err_;
  pid_t pid_;
};

inline Result run_pinion(std::vector<std::string> arguments, const Launch& launch = {}) {
  return Command(std::move(arguments), launch).wait();
}
// What `pinion stat` prints about a process.
std::string stat_of(pid_t pid);

testing::AssertionResult says(const std::string& text, const std::vector<std::string>& phrases);
testing::AssertionResult omits(const std::string& text, const std::string& phrase);
// One line on standard error that holds `cause`, nothing on standard output, and this exit status.
testing::AssertionResult refused(const Result& run, int status, const std::string& cause);

// Makes this process and its children subject to that limit, even as root.
void limit_memlock(size_t bytes);
// Makes one system call fail from now on, as a container's seccomp profile does.
void deny_system_call(int number, int error);
bool has_rdma_device();

// A process of the test's own, which runs `prepare` and then sleeps.
class Subject {
 public:
  explicit Subject(const std::function<void()>& prepare);
  Subject(const Subject&) = delete;
  Subject& operator=(const Subject&) = delete;
  ~Subject() { kill(); }

  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] std::string id() const { return std::to_string(pid_); }
  void stop() const;
  void kill();

 private:
  pid_t pid_;
  bool alive_ = true;
};

}  // namespace pinion::test
