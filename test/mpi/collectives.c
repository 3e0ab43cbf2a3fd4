// Collectives and communicators, at sizes that make the MPIs choose different algorithms.
#include <stdlib.h>

#include "mpi_test.h"

static const int counts[] = {1, 1000, 40000};

static void broadcast(void) {
  for (int i = 0; i < COUNT_OF(counts); i++) {
    const int root = i % ranks, bytes = 8 * counts[i];
    char* buffer = allocate(bytes);
    if (rank == root) fill_pattern(buffer, bytes, i);
    MPI_Bcast(buffer, bytes, MPI_BYTE, root, MPI_COMM_WORLD);
    EXPECT_PATTERN(buffer, bytes, i);
    free(buffer);
  }
}

static int sum_of_ranks_below(int end) { return end * (end - 1) / 2; }

static void reductions(void) {
  for (int i = 0; i < COUNT_OF(counts); i++) {
    const int count = counts[i];
    int *mine = allocate(count * sizeof(int)), *result = allocate(count * sizeof(int));
    for (int j = 0; j < count; j++) mine[j] = j + rank;
    MPI_Allreduce(mine, result, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int j = 0; j < count; j++) EXPECT_EQ(result[j], j * ranks + sum_of_ranks_below(ranks));
    MPI_Scan(mine, result, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int j = 0; j < count; j++) EXPECT_EQ(result[j], j * (rank + 1) + sum_of_ranks_below(rank + 1));
    MPI_Reduce(mine, result, count, MPI_INT, MPI_MAX, 1, MPI_COMM_WORLD);
    for (int j = 0; rank == 1 && j < count; j++) EXPECT_EQ(result[j], j + ranks - 1);
    free(mine);
    free(result);
  }
}

static void all_to_all(void) {
  for (int i = 0; i < COUNT_OF(counts); i++) {
    const int bytes = 4 * counts[i];
    char *out = allocate(ranks * bytes), *in = allocate(ranks * bytes);
    for (int peer = 0; peer < ranks; peer++) fill_pattern(out + peer * bytes, bytes, rank * ranks + peer);
    MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
    for (int peer = 0; peer < ranks; peer++) EXPECT_PATTERN(in + peer * bytes, bytes, peer * ranks + rank);
    free(out);
    free(in);
  }
}

static void scatter_then_gather(void) {
  for (int i = 0; i < COUNT_OF(counts); i++) {
    const int bytes = counts[i];
    char *whole = allocate(ranks * bytes), *part = allocate(bytes), *gathered = allocate(ranks * bytes);
    if (rank == 0) fill_pattern(whole, ranks * bytes, i);
    MPI_Scatter(whole, bytes, MPI_BYTE, part, bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
    MPI_Allgather(part, bytes, MPI_BYTE, gathered, bytes, MPI_BYTE, MPI_COMM_WORLD);
    EXPECT_PATTERN(gathered, ranks * bytes, i);
    free(whole);
    free(part);
    free(gathered);
  }
}

static void overlapping_nonblocking_collectives(void) {
  MPI_Request requests[3];
  MPI_Status statuses[3];
  static char buffer[100000];
  int sum;
  if (rank == 0) fill_pattern(buffer, sizeof buffer, 5);
  MPI_Ibcast(buffer, sizeof buffer, MPI_BYTE, 0, MPI_COMM_WORLD, &requests[0]);
  MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &requests[1]);
  MPI_Ibarrier(MPI_COMM_WORLD, &requests[2]);
  MPI_Waitall(3, requests, statuses);
  EXPECT_PATTERN(buffer, sizeof buffer, 5);
  EXPECT_EQ(sum, sum_of_ranks_below(ranks));
}

static void communicators_keep_their_messages_apart(void) {
  MPI_Comm reversed;
  MPI_Request requests[2];
  MPI_Status statuses[2], status;
  const int on_world = 1, on_reversed = 2;
  int value;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
  MPI_Isend(&on_world, 1, MPI_INT, next, 0, MPI_COMM_WORLD, &requests[0]);
  MPI_Isend(&on_reversed, 1, MPI_INT, ranks - 1 - next, 0, reversed, &requests[1]);
  MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &status);
  EXPECT_EQ(value, on_reversed);
  EXPECT_EQ(status.MPI_SOURCE, ranks - 1 - previous);
  MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
  EXPECT_EQ(value, on_world);
  MPI_Waitall(2, requests, statuses);
  MPI_Comm_free(&reversed);
}

const struct test_case collective_cases[] = {CASE(broadcast),
                                             CASE(reductions),
                                             CASE(all_to_all),
                                             CASE(scatter_then_gather),
                                             CASE(overlapping_nonblocking_collectives),
                                             CASE(communicators_keep_their_messages_apart),
                                             {NULL, NULL}};
