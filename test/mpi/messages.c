// Point-to-point messages.
#include <stdlib.h>
#include <sys/mman.h>

#include "mpi_test.h"

// On both sides of where an inject, an eager message and a segmented one are likely to end.
static const int sizes[] = {0, 1, 8, 63, 257, 4096, 8193, 16385, 65537, 300001, 1 << 20};
enum { largest = 1 << 20 };

static void expect_status(MPI_Status* status, int source, int tag, int bytes) {
  int count;
  MPI_Get_count(status, MPI_BYTE, &count);
  EXPECT_EQ(status->MPI_SOURCE, source);
  EXPECT_EQ(status->MPI_TAG, tag);
  EXPECT_EQ(count, bytes);
}

static void exchange_every_size(int to, int from) {
  char *out = allocate(largest), *in = allocate(largest + 1);
  for (int i = 0; i < COUNT_OF(sizes); i++) {
    MPI_Status status;
    fill_pattern(out, sizes[i], rank + i);
    MPI_Sendrecv(out, sizes[i], MPI_BYTE, to, i, in + 1, largest, MPI_BYTE, from, i, MPI_COMM_WORLD, &status);
    expect_status(&status, from, i, sizes[i]);
    EXPECT_PATTERN(in + 1, sizes[i], from + i);
    EXPECT_EQ(in[1 + sizes[i]], 0);
  }
  free(out);
  free(in);
}

static void ring_of_every_size(void) { exchange_every_size(next, previous); }

static void sends_to_self(void) { exchange_every_size(rank, rank); }

// Starts one send of every size to the next rank, all from the start of one buffer.
static char* start_sends(MPI_Request* requests, bool one_tag) {
  char* out = allocate(largest);
  fill_pattern(out, largest, rank);
  for (int i = COUNT_OF(sizes) - 1; i >= 0; i--) {
    MPI_Isend(out, sizes[i], MPI_BYTE, next, one_tag ? 0 : i, MPI_COMM_WORLD, &requests[i]);
  }
  return out;
}

static void finish_sends(MPI_Request* requests, char* out) {
  MPI_Status statuses[COUNT_OF(sizes)];
  MPI_Waitall(COUNT_OF(sizes), requests, statuses);
  free(out);
}

static void small_messages_do_not_overtake_large_ones(void) {
  MPI_Request requests[COUNT_OF(sizes)];
  char *out = start_sends(requests, true), *in = allocate(largest);
  for (int i = COUNT_OF(sizes) - 1; i >= 0; i--) {
    MPI_Status status;
    MPI_Recv(in, largest, MPI_BYTE, previous, i % 2 ? MPI_ANY_TAG : 0, MPI_COMM_WORLD, &status);
    expect_status(&status, previous, 0, sizes[i]);
    EXPECT_PATTERN(in, sizes[i], previous);
  }
  finish_sends(requests, out);
  free(in);
}

static void probes_see_unexpected_messages(void) {
  MPI_Request requests[COUNT_OF(sizes)];
  char* out = start_sends(requests, false);
  for (int i = 0; i < COUNT_OF(sizes); i++) {
    MPI_Status status;
    int found;
    MPI_Probe(MPI_ANY_SOURCE, i, MPI_COMM_WORLD, &status);
    expect_status(&status, previous, i, sizes[i]);
    char* in = allocate(sizes[i]);
    MPI_Recv(in, sizes[i], MPI_BYTE, previous, i, MPI_COMM_WORLD, &status);
    EXPECT_PATTERN(in, sizes[i], previous);
    free(in);
    MPI_Iprobe(MPI_ANY_SOURCE, i, MPI_COMM_WORLD, &found, &status);
    EXPECT_EQ(found, false);
  }
  finish_sends(requests, out);
}

static void matched_probes_hide_their_messages(void) {
  MPI_Request requests[COUNT_OF(sizes)];
  MPI_Message messages[COUNT_OF(sizes)];
  MPI_Status status;
  char* out = start_sends(requests, false);
  for (int i = COUNT_OF(sizes) - 1; i >= 0; i--) {
    MPI_Mprobe(previous, MPI_ANY_TAG, MPI_COMM_WORLD, &messages[i], &status);
    expect_status(&status, previous, i, sizes[i]);
  }
  int found;
  MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, &status);
  EXPECT_EQ(found, false);
  for (int i = 0; i < COUNT_OF(sizes); i++) {
    char* in = allocate(sizes[i]);
    MPI_Mrecv(in, sizes[i], MPI_BYTE, &messages[i], &status);
    EXPECT_PATTERN(in, sizes[i], previous);
    free(in);
  }
  finish_sends(requests, out);
}

// More messages than Open MPI's completion queue has room for.
static void wildcards_keep_each_senders_order(void) {
  enum { each = 300 };
  if (rank != 0) {
    for (int i = 0; i < each; i++) MPI_Send((int[]){rank, i}, 2, MPI_INT, 0, i % 7, MPI_COMM_WORLD);
    return;
  }
  const int total = each * (ranks - 1);
  int(*values)[2] = allocate(total * sizeof *values);
  int* received = allocate(ranks * sizeof *received);
  MPI_Request* requests = allocate(total * sizeof *requests);
  MPI_Status* statuses = allocate(total * sizeof *statuses);
  for (int i = 0; i < total; i++) {
    MPI_Irecv(values[i], 2, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &requests[i]);
  }
  MPI_Waitall(total, requests, statuses);
  for (int i = 0; i < total; i++) {
    expect_status(&statuses[i], values[i][0], values[i][1] % 7, sizeof values[i]);
    EXPECT_EQ(values[i][1], received[values[i][0]]++);
  }
  free(values);
  free(received);
  free(requests);
  free(statuses);
}

static void synchronous_sends_wait_for_the_receive(void) {
  const int bytes[] = {0, 8, 200000};
  char *out = allocate(bytes[2]), *in = allocate(bytes[2]);
  for (int i = 0; i < COUNT_OF(bytes); i++) {
    MPI_Request request;
    int done;
    fill_pattern(out, bytes[i], rank + i);
    MPI_Issend(out, bytes[i], MPI_BYTE, next, i, MPI_COMM_WORLD, &request);
    MPI_Probe(previous, i, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    EXPECT_EQ(done, false);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Recv(in, bytes[i], MPI_BYTE, previous, i, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT_PATTERN(in, bytes[i], previous + i);
  }
  free(out);
  free(in);
}

static void cancelled_receive_takes_no_message(void) {
  int cancelled, first = -1, second = -1;
  MPI_Request request;
  MPI_Status status;
  MPI_Irecv(&first, 1, MPI_INT, previous, 0, MPI_COMM_WORLD, &request);
  MPI_Cancel(&request);
  MPI_Wait(&request, &status);
  MPI_Test_cancelled(&status, &cancelled);
  EXPECT_EQ(cancelled, true);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Sendrecv(&rank, 1, MPI_INT, next, 0, &second, 1, MPI_INT, previous, 0, MPI_COMM_WORLD, &status);
  EXPECT_EQ(first, -1);
  EXPECT_EQ(second, previous);
}

static void truncation_is_an_error_that_passes(void) {
  const int bytes[] = {100, 20000, 400000};
  MPI_Comm forgiving;
  MPI_Comm_dup(MPI_COMM_WORLD, &forgiving);
  MPI_Comm_set_errhandler(forgiving, MPI_ERRORS_RETURN);
  for (int i = 0; i < COUNT_OF(bytes); i++) {
    char *out = allocate(bytes[i]), *in = allocate(bytes[i]);
    const int room = bytes[i] / 2;
    MPI_Request request;
    int error;
    fill_pattern(out, bytes[i], rank);
    MPI_Isend(out, bytes[i], MPI_BYTE, next, i, forgiving, &request);
    MPI_Error_class(MPI_Recv(in, room, MPI_BYTE, previous, i, forgiving, MPI_STATUS_IGNORE), &error);
    EXPECT_EQ(error, MPI_ERR_TRUNCATE);
    EXPECT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_SUCCESS);
    for (int at = room; at < bytes[i]; at++) EXPECT_EQ(in[at], 0);
    free(out);
    free(in);
  }
  MPI_Comm_free(&forgiving);
}

// Every second block goes out, and lands in every third.
static void derived_types(void) {
  const int shapes[][2] = {{3, 1}, {2, 5000}, {4000, 8}};
  for (int s = 0; s < COUNT_OF(shapes); s++) {
    const int blocks = shapes[s][0], length = shapes[s][1];
    int* out = allocate(sizeof(int) * 2 * blocks * length);
    int* in = allocate(sizeof(int) * 3 * blocks * length);
    for (int i = 0; i < 2 * blocks * length; i++) out[i] = i + rank + 1;
    MPI_Datatype halves, thirds;
    MPI_Type_vector(blocks, length, 2 * length, MPI_INT, &halves);
    MPI_Type_vector(blocks, length, 3 * length, MPI_INT, &thirds);
    MPI_Type_commit(&halves);
    MPI_Type_commit(&thirds);
    MPI_Sendrecv(out, 1, halves, next, s, in, 1, thirds, previous, s, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 3 * blocks * length; i++) {
      const int block = i / (3 * length), within = i % (3 * length);
      EXPECT_EQ(in[i], within < length ? block * 2 * length + within + previous + 1 : 0);
    }
    MPI_Type_free(&halves);
    MPI_Type_free(&thirds);
    free(out);
    free(in);
  }
}

static void persistent_requests(void) {
  static char out[40000], in[40000];
  MPI_Request requests[2];
  MPI_Status statuses[2];
  MPI_Recv_init(in, sizeof in, MPI_BYTE, previous, 0, MPI_COMM_WORLD, &requests[0]);
  MPI_Send_init(out, sizeof out, MPI_BYTE, next, 0, MPI_COMM_WORLD, &requests[1]);
  for (int round = 0; round < 4; round++) {
    fill_pattern(out, sizeof out, rank + round);
    MPI_Startall(2, requests);
    MPI_Waitall(2, requests, statuses);
    EXPECT_PATTERN(in, sizeof in, previous + round);
  }
  MPI_Request_free(&requests[0]);
  MPI_Request_free(&requests[1]);
}

// New pages at an old address: a stale registration would send or receive through the old ones.
static void remapped_buffers_carry_new_bytes(void) {
  const int bytes = 512 << 10;
  char* out = NULL;
  for (int round = 0; round < 4; round++) {
    out = mmap(out, 2 * bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (out ? MAP_FIXED : 0),
               -1, 0);
    EXPECT_EQ(out != MAP_FAILED, true);
    char* in = out + bytes;
    fill_pattern(out, bytes, rank + round);
    MPI_Sendrecv(out, bytes, MPI_BYTE, next, 0, in, bytes, MPI_BYTE, previous, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    EXPECT_PATTERN(in, bytes, previous + round);
  }
  munmap(out, 2 * bytes);
}

const struct test_case message_cases[] = {CASE(ring_of_every_size),
                                          CASE(sends_to_self),
                                          CASE(small_messages_do_not_overtake_large_ones),
                                          CASE(probes_see_unexpected_messages),
                                          CASE(matched_probes_hide_their_messages),
                                          CASE(wildcards_keep_each_senders_order),
                                          CASE(synchronous_sends_wait_for_the_receive),
                                          CASE(cancelled_receive_takes_no_message),
                                          CASE(truncation_is_an_error_that_passes),
                                          CASE(derived_types),
                                          CASE(persistent_requests),
                                          CASE(remapped_buffers_carry_new_bytes),
                                          {NULL, NULL}};
