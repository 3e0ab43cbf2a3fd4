// Reading a job's memory limit, from files laid out as the kernel's are.
#include "memory/budget/cgroup.h"

#include <gtest/gtest.h>

#include "unit/base/scratch.h"

namespace pinion::test {
namespace {

class Cgroup : public testing::Test {
 protected:
  void limit(const std::string& group, const std::string& bytes, size_t used) {
    files_.write(group + "/memory.max", bytes + "\n");
    files_.write(group + "/memory.current", std::to_string(used) + "\n");
  }
  size_t room(const std::string& membership) {
    return cgroup_room_bytes(files_.write("membership", membership).c_str(), files_.root().c_str());
  }

  Scratch files_;
};

TEST_F(Cgroup, TheTightestAncestorCounts) {
  limit("slurm", "9000", 2000);
  limit("slurm/job:1", "4000", 1000);
  limit("slurm/job:1/task", "max", 500);
  limit("slurm/other", "10", 0);
  EXPECT_EQ(room("0::/slurm/job:1/task\n"), 3000U);
  limit("slurm", "9000", 8000);
  EXPECT_EQ(room("0::/slurm/job:1/task\n"), 1000U);
  limit("slurm", "9000", 9001);
  EXPECT_EQ(room("0::/slurm/job:1/task\n"), 0U);
}

TEST_F(Cgroup, FilePagesCountAsFreeAndSharedMemoryDoesNot) {
  limit("job", "4000", 3900);
  files_.write("job/memory.stat", "anon 900\nfile 3000\nshmem 1000\ninactive_file 1500\nactive_file 500\n");
  EXPECT_EQ(room("0::/job\n"), 2100U);
}

TEST_F(Cgroup, VersionOneIsReadBesideAnEmptyVersionTwo) {
  files_.write("memory/memory.limit_in_bytes", "9223372036854771712\n");
  files_.write("memory/job/memory.limit_in_bytes", "4000\n");
  files_.write("memory/job/memory.usage_in_bytes", "3000\n");
  files_.write("memory/job/memory.stat", "active_file 1\ntotal_inactive_file 200\ntotal_active_file 30\n");
  EXPECT_EQ(room("5:cpu:/other\n4:memory:/job\n0::/\n"), 1230U);
  EXPECT_EQ(room("5:cpu:/job\n4:memory:/\n0::/\n"), SIZE_MAX);
}

TEST_F(Cgroup, AContainerFindsItsOwnGroupAtTheTop) {
  limit(".", "4000", 1000);
  EXPECT_EQ(room("0::/\n"), 3000U);
  EXPECT_EQ(room("0::/docker/unseen\n"), 3000U);
  EXPECT_EQ(room("0::/../elsewhere\n"), SIZE_MAX);
}

TEST_F(Cgroup, WhatCannotBeReadSetsNoLimit) {
  EXPECT_EQ(room("0::/absent\n"), SIZE_MAX);
  EXPECT_EQ(room("\nnonsense\n0::\n:/\n"), SIZE_MAX);
  EXPECT_EQ(cgroup_room_bytes(files_.path("absent").c_str(), files_.root().c_str()), SIZE_MAX);
}

}  // namespace
}  // namespace pinion::test
