// MPI_THREAD_MULTIPLE: several threads of each rank inside MPI at once.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#include "mpi_test.h"

enum { threads = 4, rounds = 6 };

static MPI_Win window;

// `work` gets a pointer to its thread's index.
static void run_in_threads(void* (*work)(void*)) {
  pthread_t handles[threads];
  int indices[threads];
  for (int i = 0; i < threads; i++) {
    indices[i] = i;
    EXPECT_EQ(pthread_create(&handles[i], NULL, work, &indices[i]), 0);
  }
  for (int i = 0; i < threads; i++) pthread_join(handles[i], NULL);
}

static void* exchange_on_own_tag(void* index) {
  const int tag = *(int*)index, sizes[] = {8, 10000, 150000};
  for (int round = 0; round < rounds; round++) {
    const int bytes = sizes[(round + tag) % COUNT_OF(sizes)];
    char *out = allocate(bytes), *in = allocate(bytes);
    fill_pattern(out, bytes, rank * threads + tag + round);
    MPI_Sendrecv(out, bytes, MPI_BYTE, next, tag, in, bytes, MPI_BYTE, previous, tag, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    EXPECT_PATTERN(in, bytes, previous * threads + tag + round);
    free(out);
    free(in);
  }
  return NULL;
}

static void threads_exchange_messages(void) { run_in_threads(exchange_on_own_tag); }

static int times_received[threads * rounds];

static void* send_then_take_any_message(void* index) {
  for (int round = 0; round < rounds; round++) {
    const int sent = *(int*)index * rounds + round;
    int received;
    MPI_Request request;
    MPI_Message message;
    MPI_Isend(&sent, 1, MPI_INT, next, sent, MPI_COMM_WORLD, &request);
    MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(&received, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT_EQ(received >= 0 && received < threads * rounds, true);
    __atomic_fetch_add(&times_received[received], 1, __ATOMIC_RELAXED);
  }
  return NULL;
}

static void threads_claim_each_message_once(void) {
  run_in_threads(send_then_take_any_message);
  for (int i = 0; i < threads * rounds; i++) {
    EXPECT_EQ(times_received[i], 1);
    times_received[i] = 0;
  }
}

static void* add_to_the_word(void* index) {
  const int64_t amount = *(int*)index + 1;
  for (int round = 0; round < rounds; round++) {
    int64_t before;
    MPI_Fetch_and_op(&amount, &before, MPI_INT64_T, 0, 0, MPI_SUM, window);
    MPI_Win_flush(0, window);
  }
  return NULL;
}

static void threads_add_to_one_word(void) {
  int64_t* word = allocate(sizeof *word);
  window = create_window(word, sizeof *word, sizeof *word);
  MPI_Win_lock_all(0, window);
  run_in_threads(add_to_the_word);
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
  EXPECT_EQ(*word, rank == 0 ? ranks * rounds * threads * (threads + 1) / 2 : 0);
  free(word);
}

const struct test_case thread_cases[] = {CASE(threads_exchange_messages),
                                         CASE(threads_claim_each_message_once),
                                         CASE(threads_add_to_one_word),
                                         {NULL, NULL}};
