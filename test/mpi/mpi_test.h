// What the files of the MPI test program share. Every case is run by all ranks of MPI_COMM_WORLD.
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define CASE(function) \
  { #function, function }
#define EXPECT_EQ(actual, expected) expect_equal(actual, expected, #actual, __FILE__, __LINE__)
#define EXPECT_PATTERN(buffer, bytes, seed) \
  expect_equal(first_mismatch(buffer, bytes, seed), -1, "first wrong byte of " #buffer, __FILE__, __LINE__)

struct test_case {
  const char* name;
  void (*run)(void);
};

// Each ends with a null name.
extern const struct test_case message_cases[], collective_cases[], one_sided_cases[], dynamic_window_cases[],
    launcher_cases[], deadlock_cases[], thread_cases[], outage_cases[];

// This rank, the number of ranks, and this rank's neighbours in a ring.
extern int rank, ranks, next, previous;

// Ends the job when the values differ.
void expect_equal(long actual, long expected, const char* what, const char* file, int line);

// Zeroed; ends the job when memory runs out.
void* allocate(size_t bytes);

// Collective. An MPI cannot map the program's own memory into its neighbours, so access takes the network.
MPI_Win create_window(void* memory, size_t bytes, int unit);

// The pattern has no short period, so bytes that land in the wrong place are noticed.
void fill_pattern(void* buffer, size_t bytes, unsigned seed);
// -1 when the whole buffer holds the pattern.
long first_mismatch(const void* buffer, size_t bytes, unsigned seed);
