// An MPI program that checks its own answers. It knows nothing of Pinion and passes on any transport.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mpi_test.h"

int rank, ranks, next, previous;

static const struct group {
  const char* name;
  const struct test_case* cases;
} groups[] = {{"messages", message_cases},    {"collectives", collective_cases},
              {"one-sided", one_sided_cases}, {"dynamic", dynamic_window_cases},
              {"launcher", launcher_cases},   {"deadlock", deadlock_cases},
              {"threads", thread_cases},      {"outage", outage_cases}};

void expect_equal(long actual, long expected, const char* what, const char* file, int line) {
  if (actual == expected) return;
  fprintf(stderr, "%s:%d: rank %d: %s is %ld, expected %ld\n", file, line, rank, what, actual, expected);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

void* allocate(size_t bytes) {
  void* memory = calloc(bytes + 1, 1);
  EXPECT_EQ(memory != NULL, true);
  return memory;
}

MPI_Win create_window(void* memory, size_t bytes, int unit) {
  MPI_Info info;
  MPI_Win window;
  MPI_Info_create(&info);
  // Without these hints MPICH carries accumulates as messages, and does not use the network's atomics.
  MPI_Info_set(info, "accumulate_ops", "same_op");
  MPI_Info_set(info, "disable_shm_accumulate", "true");
  MPI_Win_create(memory, bytes, unit, info, MPI_COMM_WORLD, &window);
  MPI_Info_free(&info);
  return window;
}

static uint8_t pattern_byte(size_t offset, unsigned seed) {
  return (uint8_t)(((uint32_t)offset + seed * 40503u + 1) * 2654435761u >> 24);
}

void fill_pattern(void* buffer, size_t bytes, unsigned seed) {
  for (size_t i = 0; i < bytes; i++) ((uint8_t*)buffer)[i] = pattern_byte(i, seed);
}

long first_mismatch(const void* buffer, size_t bytes, unsigned seed) {
  for (size_t i = 0; i < bytes; i++) {
    if (((const uint8_t*)buffer)[i] != pattern_byte(i, seed)) return (long)i;
  }
  return -1;
}

static bool selects(const char* word, const struct group* group, const struct test_case* test) {
  return strcmp(word, group->name) == 0 || strcmp(word, test->name) == 0;
}

static bool selects_any(const char* word, const struct group* group) {
  for (const struct test_case* test = group->cases; test->name; test++) {
    if (selects(word, group, test)) return true;
  }
  return false;
}

static void run_case(const struct test_case* test) {
  const double start = MPI_Wtime();
  test->run();
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) printf("passed %s (%.2f s)\n", test->name, MPI_Wtime() - start);
  fflush(stdout);
}

// The thread level that the arguments need, or -1 when one of them names nothing.
static int thread_level_for(char** words) {
  int level = MPI_THREAD_SINGLE;
  for (; *words; words++) {
    int g = 0;
    while (g < COUNT_OF(groups) && !selects_any(*words, &groups[g])) g++;
    if (g == COUNT_OF(groups)) return -1;
    if (groups[g].cases == thread_cases) level = MPI_THREAD_MULTIPLE;
  }
  return level;
}

int main(int argc, char** argv) {
  const int level = thread_level_for(argv + 1);
  if (argc < 2 || level < 0) {
    fprintf(stderr,
            "usage: %s {messages|collectives|one-sided|dynamic|launcher|deadlock|threads|outage|CASE}...\n",
            argv[0]);
    return 2;
  }
  int provided;
  MPI_Init_thread(NULL, NULL, level, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  EXPECT_EQ(provided >= level, true);
  EXPECT_EQ(ranks >= 2, true);
  next = (rank + 1) % ranks;
  previous = (rank + ranks - 1) % ranks;

  for (char** word = argv + 1; *word; word++) {
    for (int g = 0; g < COUNT_OF(groups); g++) {
      for (const struct test_case* test = groups[g].cases; test->name; test++) {
        if (selects(*word, &groups[g], test)) run_case(test);
      }
    }
  }
  MPI_Finalize();
  // MPICH leaves stdout unbuffered, and puts would write the newline apart, after another rank's output.
  if (rank == 0) fputs("all cases passed\n", stdout);
  return 0;
}
