// Calls that go wrong under Open MPI with only the obvious flags, and that `pinion run` makes right.
#include <stdlib.h>

#include "mpi_test.h"

enum { untouched = -1, tag = 5 };

// Sends `sent` integers round the ring, into the even places of room for `room`, by a matched receive.
static void receive_with_gaps(int sent, int room, bool immediate) {
  int* out = allocate(sent * sizeof(int));
  int* in = allocate(2 * room * sizeof(int));
  for (int i = 0; i < sent; i++) out[i] = rank + i;
  for (int i = 0; i < 2 * room; i++) in[i] = untouched;
  MPI_Datatype strided, type;
  MPI_Type_vector(room, 1, 2, MPI_INT, &strided);
  MPI_Type_contiguous(1, strided, &type);
  MPI_Type_commit(&type);

  MPI_Request send, receive;
  MPI_Message message;
  MPI_Status status;
  MPI_Isend(out, sent, MPI_INT, next, tag, MPI_COMM_WORLD, &send);
  MPI_Mprobe(previous, MPI_ANY_TAG, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
  if (immediate) {
    MPI_Imrecv(in, 1, type, &message, &receive);
    MPI_Wait(&receive, &status);
  } else {
    MPI_Mrecv(in, 1, type, &message, &status);
  }
  MPI_Wait(&send, MPI_STATUS_IGNORE);

  int elements;
  MPI_Get_elements(&status, type, &elements);
  EXPECT_EQ(elements, sent);
  EXPECT_EQ(status.MPI_SOURCE, previous);
  EXPECT_EQ(status.MPI_TAG, tag);
  EXPECT_EQ(message == MPI_MESSAGE_NULL, true);
  for (int i = 0; i < 2 * room; i++)
    EXPECT_EQ(in[i], i % 2 == 0 && i / 2 < sent ? previous + i / 2 : untouched);
  MPI_Type_free(&type);
  MPI_Type_free(&strided);
  free(in);
  free(out);
}

static void matched_receives_unpack(void) {
  for (int immediate = 0; immediate < 2; immediate++) {
    receive_with_gaps(2, 2, immediate);
    receive_with_gaps(3, 10, immediate);
    receive_with_gaps(0, 10, immediate);
    receive_with_gaps(50000, 50000, immediate);
  }
}

// A predefined type can have gaps too. The name is the one by which Fortran calls.
static void matched_receives_unpack_pairs(void) {
  struct {
    double value;
    int index;
  } out[2] = {{1, 11}, {2, 22}}, in[2] = {{0, 0}, {0, 0}};
  MPI_Request send;
  MPI_Message message;
  MPI_Isend(out, 2, MPI_DOUBLE_INT, next, tag, MPI_COMM_WORLD, &send);
  MPI_Mprobe(previous, tag, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
  PMPI_Mrecv(in, 2, MPI_DOUBLE_INT, &message, MPI_STATUS_IGNORE);
  MPI_Wait(&send, MPI_STATUS_IGNORE);
  EXPECT_EQ(in[0].index, 11);
  EXPECT_EQ(in[1].index, 22);
}

static void shared_windows_are_shared(void) {
  MPI_Comm node;
  MPI_Win window;
  int *own, *first, unit, first_rank = rank;
  MPI_Aint bytes;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  MPI_Win_allocate_shared(sizeof *own, sizeof *own, MPI_INFO_NULL, node, &own, &window);
  *own = rank + 100;
  MPI_Win_fence(0, window);
  MPI_Bcast(&first_rank, 1, MPI_INT, 0, node);
  MPI_Win_shared_query(window, 0, &bytes, &unit, &first);
  EXPECT_EQ(*first, first_rank + 100);
  MPI_Win_free(&window);
  MPI_Comm_free(&node);
}

// For `pinion stat` to find.
static void wait_for_each_other(void) {
  if (rank == 0) MPI_Recv(NULL, 0, MPI_INT, 1, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Barrier(MPI_COMM_WORLD);
}

const struct test_case deadlock_cases[] = {CASE(wait_for_each_other), {NULL, NULL}};

const struct test_case launcher_cases[] = {CASE(matched_receives_unpack),
                                           CASE(matched_receives_unpack_pairs),
                                           CASE(shared_windows_are_shared),
                                           {NULL, NULL}};
