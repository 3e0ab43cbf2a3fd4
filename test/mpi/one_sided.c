// One-sided communication: every synchronisation mode, kind of window and family of operation.
#include <stdint.h>
#include <stdlib.h>

#include "mpi_test.h"

static const int sizes[] = {1, 24, 4000, 20000, 300000};
enum { largest = 300000 };

struct window {
  MPI_Win handle;
  void* memory;
};

static struct window open_window(size_t bytes, int unit) {
  void* memory = allocate(bytes);
  return (struct window){create_window(memory, bytes, unit), memory};
}

static void close_window(struct window* window) {
  MPI_Win_free(&window->handle);
  free(window->memory);
}

// Inside a passive epoch: makes everything that any rank has done so far visible in the window's memory.
static void settle(MPI_Win window) {
  MPI_Win_flush_all(window);
  MPI_Win_sync(window);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Win_sync(window);
}

static void put_and_get_between_fences(MPI_Win window, const char* memory) {
  char *out = allocate(largest), *in = allocate(largest);
  for (int i = 0; i < COUNT_OF(sizes); i++) {
    fill_pattern(out, sizes[i], rank + i);
    MPI_Win_fence(0, window);
    MPI_Put(out, sizes[i], MPI_BYTE, next, i, sizes[i], MPI_BYTE, window);
    MPI_Win_fence(0, window);
    EXPECT_PATTERN(memory + i, sizes[i], previous + i);
    MPI_Get(in, sizes[i], MPI_BYTE, next, i, sizes[i], MPI_BYTE, window);
    MPI_Win_fence(0, window);
    EXPECT_PATTERN(in, sizes[i], rank + i);
  }
  free(out);
  free(in);
}

static void fence(void) {
  struct window window = open_window(largest + COUNT_OF(sizes), 1);
  put_and_get_between_fences(window.handle, window.memory);
  close_window(&window);
}

static void allocated_window(void) {
  MPI_Win window;
  char* memory;
  MPI_Win_allocate(largest + COUNT_OF(sizes), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
  put_and_get_between_fences(window, memory);
  MPI_Win_free(&window);
}

static void post_start_complete_wait(void) {
  struct window window = open_window(largest, 1);
  char* out = allocate(largest);
  MPI_Group world, origin, target;
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  MPI_Group_incl(world, 1, &previous, &origin);
  MPI_Group_incl(world, 1, &next, &target);
  for (int i = 0; i < COUNT_OF(sizes); i++) {
    fill_pattern(out, sizes[i], rank + i);
    MPI_Win_post(origin, 0, window.handle);
    MPI_Win_start(target, 0, window.handle);
    MPI_Put(out, sizes[i], MPI_BYTE, next, 0, sizes[i], MPI_BYTE, window.handle);
    MPI_Win_complete(window.handle);
    MPI_Win_wait(window.handle);
    EXPECT_PATTERN(window.memory, sizes[i], previous + i);
  }
  MPI_Group_free(&world);
  MPI_Group_free(&origin);
  MPI_Group_free(&target);
  free(out);
  close_window(&window);
}

// A get and a put are not atomic, so the total is right only if the lock excludes.
static void exclusive_and_shared_locks(void) {
  enum { rounds = 5 };
  struct window window = open_window(sizeof(int), sizeof(int));
  int value;
  for (int round = 0; round < rounds; round++) {
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.handle);
    MPI_Get(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window.handle);
    MPI_Win_flush(0, window.handle);
    value++;
    MPI_Put(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window.handle);
    MPI_Win_unlock(0, window.handle);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window.handle);
  MPI_Get(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window.handle);
  MPI_Win_unlock(0, window.handle);
  EXPECT_EQ(value, rounds * ranks);
  close_window(&window);
}

static void lock_all_with_flushes_and_requests(void) {
  struct window window = open_window(largest, 1);
  char *out = allocate(largest), *in = allocate(largest);
  MPI_Win_lock_all(0, window.handle);
  for (int i = 0; i < COUNT_OF(sizes); i++) {
    MPI_Request request;
    fill_pattern(out, sizes[i], rank + i);
    if (i % 2) {
      MPI_Rput(out, sizes[i], MPI_BYTE, next, 0, sizes[i], MPI_BYTE, window.handle, &request);
      MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
      MPI_Put(out, sizes[i], MPI_BYTE, next, 0, sizes[i], MPI_BYTE, window.handle);
      MPI_Win_flush_local(next, window.handle);
    }
    fill_pattern(out, sizes[i], 999);
    settle(window.handle);
    EXPECT_PATTERN(window.memory, sizes[i], previous + i);
    MPI_Rget(in, sizes[i], MPI_BYTE, next, 0, sizes[i], MPI_BYTE, window.handle, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT_PATTERN(in, sizes[i], rank + i);
    settle(window.handle);
  }
  MPI_Win_unlock_all(window.handle);
  free(out);
  free(in);
  close_window(&window);
}

static void accumulates_from_every_rank(void) {
  const int counts[] = {1, 100, 5000};
  for (int i = 0; i < COUNT_OF(counts); i++) {
    const int count = counts[i];
    struct window window = open_window(count * sizeof(double), sizeof(double));
    double *mine = allocate(count * sizeof(double)), *before = allocate(count * sizeof(double));
    for (int j = 0; j < count; j++) mine[j] = j + 1;
    MPI_Win_lock_all(0, window.handle);
    MPI_Accumulate(mine, count, MPI_DOUBLE, 0, 0, count, MPI_DOUBLE, MPI_SUM, window.handle);
    settle(window.handle);
    MPI_Get_accumulate(mine, count, MPI_DOUBLE, before, count, MPI_DOUBLE, 0, 0, count, MPI_DOUBLE, MPI_SUM,
                       window.handle);
    settle(window.handle);
    for (int j = 0; j < count; j++) {
      EXPECT_EQ(before[j] >= mine[j] * ranks && before[j] < mine[j] * 2 * ranks, true);
      if (rank == 0) EXPECT_EQ(((double*)window.memory)[j], mine[j] * 2 * ranks);
    }
    MPI_Win_unlock_all(window.handle);
    free(mine);
    free(before);
    close_window(&window);
  }
}

static void accumulates_from_one_rank_stay_in_order(void) {
  struct window window = open_window(sizeof(int), sizeof(int));
  int values[20], last;
  MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window.handle);
  for (int i = 0; i < COUNT_OF(values); i++) {
    values[i] = i + 1;
    MPI_Accumulate(&values[i], 1, MPI_INT, next, 0, 1, MPI_INT, MPI_REPLACE, window.handle);
  }
  MPI_Fetch_and_op(&values[0], &last, MPI_INT, next, 0, MPI_REPLACE, window.handle);
  MPI_Win_unlock(next, window.handle);
  EXPECT_EQ(last, COUNT_OF(values));
  close_window(&window);
}

static void fetch_and_add_hands_out_each_ticket_once(void) {
  enum { each = 10 };
  struct window window = open_window(sizeof(int64_t), sizeof(int64_t));
  const int64_t one = 1;
  int* drawn = allocate(each * ranks * sizeof *drawn);
  MPI_Win_lock_all(0, window.handle);
  for (int i = 0; i < each; i++) {
    int64_t ticket;
    MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, 0, MPI_SUM, window.handle);
    MPI_Win_flush(0, window.handle);
    EXPECT_EQ(ticket >= 0 && ticket < each * ranks, true);
    drawn[ticket]++;
  }
  MPI_Win_unlock_all(window.handle);
  MPI_Allreduce(MPI_IN_PLACE, drawn, each * ranks, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  for (int ticket = 0; ticket < each * ranks; ticket++) EXPECT_EQ(drawn[ticket], 1);
  free(drawn);
  close_window(&window);
}

static void compare_and_swap_has_one_winner(void) {
  struct window window = open_window(sizeof(int32_t), sizeof(int32_t));
  const int32_t vacant = 0, claim = rank + 1;
  MPI_Win_lock_all(0, window.handle);
  for (int target = 0; target < ranks; target++) {
    int32_t found, holder;
    MPI_Compare_and_swap(&claim, &vacant, &found, MPI_INT32_T, target, 0, window.handle);
    MPI_Win_flush(target, window.handle);
    // The sum is the holder's claim only if nobody else saw a vacancy.
    MPI_Allreduce(found == vacant ? &claim : &vacant, &holder, 1, MPI_INT32_T, MPI_SUM, MPI_COMM_WORLD);
    EXPECT_EQ(found == vacant ? claim : found, holder);
  }
  MPI_Win_unlock_all(window.handle);
  close_window(&window);
}

static void strided_target(void) {
  enum { blocks = 20, length = 30, count = blocks * length };
  struct window window = open_window(2 * count * sizeof(int), sizeof(int));
  int out[count], in[count];
  for (int i = 0; i < count; i++) out[i] = i + rank + 1;
  MPI_Datatype halves;
  MPI_Type_vector(blocks, length, 2 * length, MPI_INT, &halves);
  MPI_Type_commit(&halves);
  MPI_Win_fence(0, window.handle);
  MPI_Put(out, count, MPI_INT, next, 0, 1, halves, window.handle);
  MPI_Win_fence(0, window.handle);
  MPI_Accumulate(out, count, MPI_INT, next, 0, 1, halves, MPI_SUM, window.handle);
  MPI_Win_fence(0, window.handle);
  MPI_Get(in, count, MPI_INT, next, 0, 1, halves, window.handle);
  MPI_Win_fence(0, window.handle);
  for (int i = 0; i < count; i++) {
    const int* block = (int*)window.memory + i / length * 2 * length;
    EXPECT_EQ(in[i], 2 * out[i]);
    EXPECT_EQ(block[i % length], 2 * (i + previous + 1));
    EXPECT_EQ(block[length + i % length], 0);
  }
  MPI_Type_free(&halves);
  close_window(&window);
}

static void dynamic_window(void) {
  MPI_Win window;
  char *out = allocate(largest), *in = allocate(largest);
  MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  MPI_Win_lock_all(0, window);
  for (int i = 0; i < COUNT_OF(sizes); i++) {
    char* memory = allocate(sizes[i]);
    MPI_Aint mine, theirs;
    MPI_Win_attach(window, memory, sizes[i]);
    MPI_Get_address(memory, &mine);
    MPI_Sendrecv(&mine, 1, MPI_AINT, previous, 0, &theirs, 1, MPI_AINT, next, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    fill_pattern(out, sizes[i], rank + i);
    MPI_Put(out, sizes[i], MPI_BYTE, next, theirs, sizes[i], MPI_BYTE, window);
    MPI_Win_flush(next, window);
    MPI_Get(in, sizes[i], MPI_BYTE, next, theirs, sizes[i], MPI_BYTE, window);
    settle(window);
    EXPECT_PATTERN(memory, sizes[i], previous + i);
    EXPECT_PATTERN(in, sizes[i], rank + i);
    MPI_Win_detach(window, memory);
    free(memory);
  }
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
  free(out);
  free(in);
}

const struct test_case one_sided_cases[] = {CASE(fence),
                                            CASE(allocated_window),
                                            CASE(post_start_complete_wait),
                                            CASE(exclusive_and_shared_locks),
                                            CASE(lock_all_with_flushes_and_requests),
                                            CASE(accumulates_from_every_rank),
                                            CASE(accumulates_from_one_rank_stay_in_order),
                                            CASE(fetch_and_add_hands_out_each_ticket_once),
                                            CASE(compare_and_swap_has_one_winner),
                                            CASE(strided_target),
                                            {NULL, NULL}};

const struct test_case dynamic_window_cases[] = {CASE(dynamic_window), {NULL, NULL}};
