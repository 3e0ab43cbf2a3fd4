// With PINION_TEST_JITTER=SEED, ranks fall behind at random as they do on a busy machine. A test that then
// fails assumed an order that nothing enforces.
#pragma once

namespace pinion::test {

// Call once in each forked rank. Without the setting, no rank ever falls behind.
void start_jitter(int rank);
// Sleeps for some time slices, once in so many calls, and returns whether it did.
bool fall_behind(unsigned once_in);

}  // namespace pinion::test
