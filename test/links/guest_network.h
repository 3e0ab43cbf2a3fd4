// The networks of test/vm/network, for tests that run in the VM.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <set>
#include <string>

#include "api/harness/rank.h"

namespace pinion::test {

inline bool run_network_script(const std::string& arguments) {
  // The shell's arguments are the tests' own words.
  setenv("NETWORK_SCRIPT", PINION_SOURCE_DIR "/test/vm/network", 1);
  return std::system(("exec \"$NETWORK_SCRIPT\" " + arguments).c_str()) == 0;
}

// Within a job.
inline void change_network(const std::string& arguments, Where where = {}) {
  if (!run_network_script(arguments)) abandon("test/vm/network " + arguments + " failed", where);
}

inline uint64_t bytes_sent_by(const std::string& port) {
  uint64_t bytes = 0;
  std::ifstream("/sys/class/net/" + port + "/statistics/tx_bytes") >> bytes;
  return bytes;
}

// Rank 0 has the ports `a`, and rank 1 the ports `b`.
inline Job between(const std::string& a, const std::string& b) {
  return {.rank_settings = {{0, {{"FI_PINION_DEVICE", a}}}, {1, {{"FI_PINION_DEVICE", b}}}}};
}

// Building takes seconds, so the tests of a program share a network until one breaks it. Repair is not enough
// then: an endpoint that closes on an unplugged port leaves Soft-RoCE deaf, as docs/failover.md says.
class GuestNetwork : public testing::Test {
 protected:
  void SetUp() override {
    if (access("/run/job/boot", F_OK) != 0 || !over_verbs())
      GTEST_SKIP() << "needs FI_PINION_LINK=verbs test/vm/run";
    build("rails");
  }

  void TearDown() override {
    if (!is_damaged_) return;
    EXPECT_TRUE(run_network_script("remove"));
    built_.clear();
  }

  static void build(const std::string& part) {
    if (built_.insert(part).second) {
      ASSERT_TRUE(run_network_script(part));
    }
  }
  void will_damage() { is_damaged_ = true; }

 private:
  struct Removal : testing::Environment {
    void TearDown() override { EXPECT_TRUE(built_.empty() || run_network_script("remove")); }
  };

  static inline std::set<std::string> built_;
  static inline const testing::Environment* const removal_ = testing::AddGlobalTestEnvironment(new Removal);
  bool is_damaged_ = false;
};

}  // namespace pinion::test
