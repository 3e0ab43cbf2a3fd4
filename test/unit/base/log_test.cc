// Log lines: where they go, and how repeats are counted.
#include "observe/log.h"

#include <gtest/gtest.h>

#include <cerrno>
#include <string>
#include <vector>

#include "base/os/system.h"
#include "in_child.h"

namespace pinion::test {
namespace {

using Lines = std::vector<std::string>;

Lines lines;
LogLevel most_detail = LogLevel::warn;

constexpr LogSink recorder{[](LogLevel level) noexcept { return level <= most_detail; },
                           [](LogLevel, const LogSite&, const char* line) noexcept {
                             lines.emplace_back(line);
                             errno = EIO;
                           }};

// A site counts for the life of its process.
void recording(LogLevel level, const std::function<void()>& body) {
  in_child([&] {
    set_log_sink(&recorder);
    log_repeat_counts();
    lines.clear();
    most_detail = level;
    body();
  });
}

TEST(Log, AFloodOfWarningsIsAHandfulOfLinesAndACount) {
  recording(LogLevel::warn, [] {
    const uint64_t before = warning_count();
    for (int i = 1; i <= 1'000'002; ++i) PINION_WARN("failure {}", i);
    log_repeat_counts();
    log_repeat_counts();
    EXPECT_EQ(lines, (Lines{"failure 1", "failure 1000 (seen 1000 times)",
                            "failure 1000000 (seen 1000000 times)", "failure 1 (seen 1000002 times)"}));
    EXPECT_EQ(warning_count() - before, 1'000'002);
  });
}

TEST(Log, DebugLevelShowsEveryRepeat) {
  recording(LogLevel::debug, [] {
    for (int i = 1; i <= 2; ++i) PINION_WARN("failure {}", i);
    EXPECT_EQ(lines, (Lines{"failure 1", "failure 2 (seen 2 times)"}));
  });
}

TEST(Log, HiddenLevelsDoNotEvaluateTheirArguments) {
  recording(LogLevel::info, [] {
    int evaluated = 0;
    PINION_INFO("shown {}", ++evaluated);
    PINION_DEBUG("hidden {}", ++evaluated);
    EXPECT_EQ(lines, Lines{"shown 1"});
    EXPECT_EQ(evaluated, 1);
  });
}

TEST(Log, ForeignTextStaysOneBoundedLineAndErrnoSurvives) {
  recording(LogLevel::warn, [] {
    errno = ENOMEM;
    PINION_WARN("from {}", "a\nb\033[2J{}%s");
    EXPECT_EQ(errno, ENOMEM);
    PINION_WARN("{}", std::string(100'000, 'x'));
    ASSERT_EQ(lines.size(), 2);
    EXPECT_EQ(lines[0], "from a?b?[2J{}%s");
    EXPECT_LT(lines[1].size(), 1024);
  });
}

TEST(Log, WithoutASinkWarningsReachStandardError) {
  in_child([] {
    set_log_sink(nullptr);
    testing::internal::CaptureStderr();
    PINION_INFO("quiet");
    PINION_WARN("loud {:.1f}", 1.5);
    EXPECT_EQ(testing::internal::GetCapturedStderr(),
              "pinion [" + host_name() + ":" + std::to_string(getpid()) + "]: loud 1.5\n");
  });
}

}  // namespace
}  // namespace pinion::test
