// One scripted adapter behind the linker's --wrap. It records calls and moves no data.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "base/os/file_descriptor.h"
#include "device/handles.h"

namespace pinion::test {

struct PostedRequest {
  uint64_t wr_id;
  ibv_wr_opcode opcode;
  unsigned flags;
  uint64_t remote_address;

  [[nodiscard]] bool signalled() const { return (flags & IBV_SEND_SIGNALED) != 0; }
};

class MockVerbs : public testing::Test {
 public:
  MockVerbs();
  ~MockVerbs() override;

  // Returns once the control thread has acknowledged it.
  void raise(const ibv_async_event& event);

  // What the adapter is like.
  ibv_device device{};
  ibv_device_attr attributes{};
  ibv_port_attr port{};
  int open_error = 0;
  int srq_error = 0;
  int pin_error = 0;
  int post_error = 0;
  bool kernel_copies_on_fork = true;
  bool fork_initialized = false;  // registered pages are hidden from children
  bool too_late_for_fork_init = false;
  std::function<int(const ibv_qp_init_attr&)> qp_error = [](const ibv_qp_init_attr&) { return 0; };

  // What was done to it.
  int live_objects = 0;
  std::vector<int> pinned_access;
  std::vector<uint32_t> inline_trials;
  std::vector<ibv_qp_attr> transitions;
  std::vector<PostedRequest> posted;
  int doorbells = 0;

  FileDescriptor async_fd;
  std::mutex events_mutex;
  std::deque<ibv_async_event> events;
  size_t unacknowledged = 0;
};

}  // namespace pinion::test
