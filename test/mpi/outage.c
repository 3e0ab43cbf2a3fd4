// Checked traffic of every kind, for as long as somebody outside takes to break the network.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "mpi_test.h"

static const int sizes[] = {8, 3000, 20000, 300000};
enum { largest = 300000, summed = 500 };

static void exchange(int round, char* out, char* in) {
  const int bytes = sizes[round % COUNT_OF(sizes)];
  fill_pattern(out, bytes, round + rank);
  MPI_Sendrecv(out, bytes, MPI_BYTE, next, 0, in, bytes, MPI_BYTE, previous, 0, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
  EXPECT_PATTERN(in, bytes, round + previous);
}

static void reduce(int round) {
  long values[summed];
  for (int i = 0; i < summed; i++) values[i] = round + i + rank;
  MPI_Allreduce(MPI_IN_PLACE, values, summed, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  for (int i = 0; i < summed; i++) EXPECT_EQ(values[i], ranks * (round + i) + ranks * (ranks - 1) / 2);
}

static void accumulate(int round, MPI_Win window) {
  const long one = 1, amount = round;
  long earlier;
  MPI_Fetch_and_op(&one, &earlier, MPI_LONG, next, 0, MPI_SUM, window);
  MPI_Accumulate(&amount, 1, MPI_LONG, next, 1, 1, MPI_LONG, MPI_SUM, window);
  MPI_Win_flush(next, window);
  EXPECT_EQ(earlier, round);
}

// Rank 0 makes the file "flowing" in the directory that OUTAGE_DIRECTORY names, and the job goes on until
// some rounds after the file "broken" has appeared there.
static void traffic_across_an_outage(void) {
  const char* directory = getenv("OUTAGE_DIRECTORY");
  EXPECT_EQ(directory && chdir(directory) == 0, true);
  char *out = allocate(largest), *in = allocate(largest);
  long* counters = allocate(2 * sizeof(long));
  MPI_Win window = create_window(counters, 2 * sizeof(long), sizeof(long));
  MPI_Win_lock_all(0, window);
  int round = 0;
  for (int left = 2 * COUNT_OF(sizes); left > 0; round++) {
    exchange(round, out, in);
    reduce(round);
    accumulate(round, window);
    if (rank == 0 && round == COUNT_OF(sizes)) fclose(fopen("flowing", "w"));
    if (rank == 0 && access("broken", F_OK) == 0) left--;
    MPI_Bcast(&left, 1, MPI_INT, 0, MPI_COMM_WORLD);
  }
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
  EXPECT_EQ(counters[0], round);
  EXPECT_EQ(counters[1], (long)round * (round - 1) / 2);
  free(counters);
  free(out);
  free(in);
}

const struct test_case outage_cases[] = {CASE(traffic_across_an_outage), {0}};
