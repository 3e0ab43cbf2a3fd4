// Runs part of a test in a process of its own.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <functional>

namespace pinion::test {

// For tests of state that a process has only once. `body` may use EXPECT and ASSERT.
inline void in_child(const std::function<void()>& body) {
  std::ignore = std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    EXPECT_NO_THROW(body());
    std::ignore = std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0) << "the child failed";
}

}  // namespace pinion::test
