// Among how many endpoints the node's memory for loans is divided.
#include "memory/budget/loan_ceiling.h"

#include <gtest/gtest.h>

#include "unit/base/scratch.h"

namespace pinion::test {
namespace {

TEST(LoanCeiling, EachEndpointCountsOnce) {
  const Scratch files;
  const std::string table = files.write("unix", R"(Num       RefCount Protocol Flags    Type St Inode Path
0000000000000000: 00000002 00000000 00010000 0005 01 701 @pinion/127.0.0.1:40001
0000000000000000: 00000003 00000000 00000000 0005 03 702 @pinion/127.0.0.1:40001
0000000000000000: 00000002 00000000 00000000 0002 01 703 @pinion/wake-1f
0000000000000000: 00000002 00000000 00000000 0005 01 704 @pinion/10.0.0.1:40002
0000000000000000: 00000002 00000000 00010000 0005 01 705 @another/127.0.0.1:40003
)");
  EXPECT_EQ(endpoints_on_node(table.c_str()), 2);
  EXPECT_EQ(endpoints_on_node(files.path("absent").c_str()), 1);
}

}  // namespace
}  // namespace pinion::test
