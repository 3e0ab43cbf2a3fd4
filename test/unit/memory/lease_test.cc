// A lease's key is dead by the time a call that replaces its pages returns, and no sooner than that.
#include "unit/memory/monitors.h"
#include "unit/memory/replacements.h"

namespace pinion::test {
namespace {

class Leases : public MonitorTest {
 protected:
  static std::unique_ptr<Lease> lease(Rig& rig, Span pages, bool pages_stay = false) {
    std::unique_ptr<Lease> made;
    EXPECT_EQ(rig.cache.lease(pages.data(), pages.size(), Access::remote_write, pages_stay, made), 0);
    return made;
  }
  static bool can_wait() {
    return GetParam() == MonitorChoice::userfaultfd || GetParam() == MonitorChoice::memhooks;
  }
};

INSTANTIATE_TEST_SUITE_P(Monitor, Leases, every_monitor, name_of_monitor);

TEST_P(Leases, EndBeforeTheirOwnPagesAreReplaced) {
  run([](Rig& rig) {
    const Span spared = map_apart(8 * page);
    EXPECT_NE(lease(rig, spared, true), nullptr);
    const auto bystander = lease(rig, spared);
    ASSERT_EQ(bystander != nullptr, can_wait());
    for (const Replacement& way : replacements()) {
      const bool unseen = rig.monitor == MonitorChoice::memhooks && way.route == Replacement::raw_call;
      if (!can_wait() || unseen) continue;
      const Span pages = map_apart(8 * page);
      const auto held = lease(rig, pages);
      ASSERT_NE(held, nullptr) << way.name;
      EXPECT_FALSE(held->is_revoked()) << way.name;
      way.replace(pages);
      EXPECT_TRUE(held->is_revoked()) << way.name;
      EXPECT_FALSE(bystander->is_revoked()) << way.name;
    }
  });
}

TEST_P(Leases, AreNotGivenOnSharedMemoryThatMayChange) {
  run([](Rig& rig) {
    void* shared = mmap(nullptr, page, read_write, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT_EQ(lease(rig, {static_cast<uint8_t*>(shared), page}), nullptr);
  });
}

}  // namespace
}  // namespace pinion::test
