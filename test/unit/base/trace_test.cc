// The trace's writer, on files and limits that work against it.
#include "observe/trace.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cstring>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/os/system.h"
#include "in_child.h"
#include "observe/log.h"
#include "observe/trace_format.h"
#include "scratch.h"

namespace pinion::test {
namespace {

struct Written {
  explicit Written(const std::string& path) {
    const std::string bytes = contents_of(path);
    if (bytes.size() < sizeof header) throw std::runtime_error(path + " has no header");
    std::memcpy(&header, bytes.data(), sizeof header);
    records.resize((bytes.size() - sizeof header) / sizeof(TraceRecord));
    bytes.copy(reinterpret_cast<char*>(records.data()), records.size() * sizeof(TraceRecord), sizeof header);
  }

  TraceHeader header{};
  std::vector<TraceRecord> records;
};

std::string refusal_of(const std::string& path) {
  try {
    start_trace(path);
  } catch (const Error& error) {
    return error.what();
  }
  return "no refusal";
}

void limit_file_size(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

// A file system of the process's own, gone when it ends.
bool mount_small_disk(const std::string& directory, const char* options) {
  return unshare(CLONE_NEWNS) == 0 && mount("none", "/", "none", MS_REC | MS_PRIVATE, nullptr) == 0 &&
         mount("small", directory.c_str(), "tmpfs", 0, options) == 0;
}

class Trace : public testing::Test {
 protected:
  Scratch scratch_;
  std::string path_ = scratch_.path("trace");
};

TEST_F(Trace, RecordsOnlyWhileItIsOnAndIsTrimmedAtTheEnd) {
  in_child([this] {
    trace(TraceEvent::hit, 1, 1);
    start_trace(path_);
    start_trace(scratch_.path("ignored"));
    trace(TraceEvent::miss, 0x1000, 4096, 2);
    finish_trace();
    trace(TraceEvent::hit, 1, 1);
  });
  const Written written(path_);
  EXPECT_EQ(written.header.finished, 1);
  ASSERT_EQ(written.records.size(), 1);
  const TraceRecord& record = written.records[0];
  EXPECT_EQ(std::tuple(record.event, record.subject, record.amount, record.detail),
            std::tuple(TraceEvent::miss, 0x1000, 4096, 2));
  EXPECT_GE(record.time_ns, written.header.start_ns);
  EXPECT_NE(access(scratch_.path("ignored").c_str(), F_OK), 0);
}

TEST_F(Trace, ThePathNamesHostAndProcess) {
  in_child([this] {
    EXPECT_NE(refusal_of(path_ + "%x").find("after % only h"), std::string::npos);
    EXPECT_NE(refusal_of(path_ + "%").find("after % only h"), std::string::npos);
    start_trace(path_ + ".%h.%p.%%");
    EXPECT_EQ(Written(path_ + "." + host_name() + "." + std::to_string(getpid()) + ".%").header.pid,
              getpid());
  });
}

TEST_F(Trace, StaysBoundedAndKeepsTheNewestEventsOfEveryThread) {
  in_child([this] {
    start_trace(path_);
    const auto work = [] {
      for (int i = 0; i < 300'000; ++i) trace(TraceEvent::hit, 1, 1);
    };
    std::array threads{std::thread(work), std::thread(work)};
    for (std::thread& thread : threads) thread.join();
    trace(TraceEvent::unmap, 2, 2);
    finish_trace();
  });
  const Written written(path_);
  EXPECT_EQ(written.header.events, 600'001);
  ASSERT_EQ(written.records.size(), 1 << 19);
  EXPECT_EQ(written.records[600'000 % (1 << 19)].event, TraceEvent::unmap);
}

TEST_F(Trace, FinishesUnderARecordingThread) {
  in_child([this] {
    start_trace(path_);
    std::atomic<int> rounds = 0;
    std::thread late([&rounds] {
      while (++rounds < 200'000) record_trace(TraceEvent::hit, 1, 1, 0);
    });
    while (rounds == 0) sched_yield();
    finish_trace();
    late.join();
  });
  EXPECT_EQ(Written(path_).header.finished, 1);
}

TEST_F(Trace, AForkedChildLeavesItsParentsFileAlone) {
  in_child([this] {
    start_trace(path_);
    trace(TraceEvent::hit, 1, 1);
    in_child([this] {
      trace(TraceEvent::miss, 2, 2);
      finish_trace();
      const uint64_t warnings = warning_count();
      start_trace(path_);
      EXPECT_EQ(warning_count(), warnings + 1);
      trace(TraceEvent::eviction, 3, 3);
      const Written own(path_ + "." + host_name() + "." + std::to_string(getpid()));
      EXPECT_EQ(own.records[0].event, TraceEvent::eviction);
    });
    trace(TraceEvent::hit, 1, 1);
  });
  const Written written(path_);
  EXPECT_EQ(written.header.events, 2);
  EXPECT_EQ(written.header.finished, 0);
  EXPECT_EQ(written.records[1].event, TraceEvent::hit);
}

TEST_F(Trace, ReplacesAnOldTraceWhole) {
  for (const int events : {5, 1}) {
    in_child([&] {
      start_trace(path_);
      for (int i = 0; i < events; ++i) trace(TraceEvent::hit, 1, 1);
    });
  }
  const Written written(path_);
  EXPECT_EQ(written.header.events, 1);
  EXPECT_EQ(written.records[1].stamp, 0);
}

TEST_F(Trace, NeverWritesOverAnythingElse) {
  const std::string precious = scratch_.write("thesis", "four years of work");
  const std::string empty = scratch_.write("empty", "");
  ASSERT_EQ(symlink(empty.c_str(), scratch_.path("soft").c_str()), 0);
  ASSERT_EQ(link(empty.c_str(), scratch_.path("hard").c_str()), 0);
  ASSERT_EQ(mkfifo(scratch_.path("pipe").c_str(), 0600), 0);
  in_child([this] {
    for (const auto& [name, cause] : {std::pair{"thesis", "is not a Pinion trace"},
                                      {"soft", "symbolic link"},
                                      {"hard", "hard links"},
                                      {"pipe", "not a regular file"},
                                      {"", "Is a directory"},
                                      {"missing/trace", "No such file"}}) {
      const std::string refusal = refusal_of(scratch_.path(name));
      EXPECT_NE(refusal.find(cause), std::string::npos) << refusal;
    }
    EXPECT_FALSE(tracing);
  });
  EXPECT_EQ(contents_of(precious), "four years of work");
  EXPECT_EQ(contents_of(empty), "");
}

TEST_F(Trace, GoesOnInAFileThatWasEmptied) {
  in_child([this] {
    start_trace(path_);
    trace(TraceEvent::hit, 1, 1);
    ASSERT_EQ(truncate(path_.c_str(), 0), 0);
    trace(TraceEvent::miss, 2, 2);
    const Written written(path_);
    EXPECT_EQ(written.header.magic, trace_magic);
    EXPECT_EQ(written.records.at(1).event, TraceEvent::miss);
    ASSERT_EQ(truncate(path_.c_str(), 0), 0);
    finish_trace();
  });
  EXPECT_EQ(Written(path_).header.finished, 1);
}

TEST_F(Trace, NeverWritesToADescriptorThatTheProgramReused) {
  const std::string precious = scratch_.write("thesis", "four years of work");
  in_child([&] {
    const int number = dup(STDOUT_FILENO);
    close(number);
    start_trace(path_);
    ASSERT_EQ(close(number), 0);
    ASSERT_EQ(open(precious.c_str(), O_RDWR), number);
    trace(TraceEvent::hit, 1, 1);
    EXPECT_FALSE(tracing);
    finish_trace();
    EXPECT_EQ(close(number), 0);
  });
  EXPECT_EQ(contents_of(precious), "four years of work");
}

TEST_F(Trace, EndsWhenTheFileSizeLimitDropsBelowIt) {
  in_child([this] {
    start_trace(path_);
    ASSERT_EQ(dup2(open("/dev/null", O_WRONLY), STDERR_FILENO), STDERR_FILENO);  // it may be a long log
    limit_file_size(sizeof(TraceHeader) + 3 * sizeof(TraceRecord));
    for (int i = 0; i < 10; ++i) trace(TraceEvent::hit, 1, 1);
  });
  EXPECT_EQ(Written(path_).header.events, 3);
}

TEST_F(Trace, FitsAFileSizeLimit) {
  in_child([this] {
    limit_file_size(100'000);
    start_trace(path_);
    for (int i = 0; i < 10'000; ++i) trace(TraceEvent::hit, 1, 1);
  });
  EXPECT_EQ(Written(path_).header.capacity, 2048);
}

TEST_F(Trace, AFullDiskShrinksTheRingOrRefusesIt) {
  const pid_t child = fork();
  if (child == 0) _exit(mount_small_disk(scratch_.root(), "size=16k") ? 0 : 1);
  int status = 0;
  waitpid(child, &status, 0);
  if (status != 0) GTEST_SKIP() << "mounting a small file system needs privileges";
  in_child([this] {
    ASSERT_TRUE(mount_small_disk(scratch_.root(), "size=16k"));
    EXPECT_NE(refusal_of(path_).find("No space left"), std::string::npos);
    ASSERT_TRUE(mount_small_disk(scratch_.root(), "size=200k"));
    start_trace(path_);
    scratch_.write("filler", std::string(200'000, 'x'));
    for (int i = 0; i < 10'000; ++i) trace(TraceEvent::hit, 1, 1);
    EXPECT_EQ(Written(path_).header.capacity, 4096);
  });
}

}  // namespace
}  // namespace pinion::test
