// Runs a suite once for each monitor.
#pragma once

#include <dirent.h>

#include "unit/memory/rig.h"

namespace pinion::test {

class MonitorTest : public testing::TestWithParam<MonitorChoice> {
 protected:
  static bool caches() { return GetParam() != MonitorChoice::none; }
  static void run(const std::function<void(Rig&)>& body) {
    with_real_pins(GetParam(), [&] {
      Rig rig(GetParam());
      ASSERT_EQ(monitor_in_use(), GetParam());
      body(rig);
    });
  }
};

inline const auto every_monitor = testing::Values(MonitorChoice::userfaultfd, MonitorChoice::memhooks,
                                                  MonitorChoice::external, MonitorChoice::none);

inline std::string name_of_monitor(const testing::TestParamInfo<MonitorChoice>& info) {
  return name_of(info.param);
}

inline std::vector<pid_t> threads_of_process() {
  std::vector<pid_t> threads;
  DIR* tasks = opendir("/proc/self/task");
  while (const dirent* entry = readdir(tasks))
    if (const pid_t id = std::atoi(entry->d_name)) threads.push_back(id);
  closedir(tasks);
  return threads;
}

}  // namespace pinion::test
