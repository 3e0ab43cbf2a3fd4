/* Prints the nanoseconds of one flushed MPI_Put, and then of one MPI_Get, for each BYTES:COUNT argument.
   Rank 0 accesses the window of rank 1, which waits in a barrier. */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static double measure(bool put, char* buffer, int bytes, int count, MPI_Win window) {
  double start = 0;
  for (int round = -1 - count / 10; round < count; ++round) {
    if (round == 0) start = MPI_Wtime();
    if (put) {
      MPI_Put(buffer, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, window);
    } else {
      MPI_Get(buffer, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, window);
    }
    MPI_Win_flush(1, window);
  }
  return (MPI_Wtime() - start) * 1e9 / count;
}

static void put_and_get(int bytes, int count, int rank) {
  char* exposed = calloc(bytes, 1);
  char* buffer = malloc(bytes);
  if (exposed == NULL || buffer == NULL) MPI_Abort(MPI_COMM_WORLD, 1);
  MPI_Win window;
  MPI_Win_create(exposed, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  if (rank == 0) {
    MPI_Win_lock_all(0, window);
    memset(buffer, 1, bytes);
    printf("%.2f\n", measure(true, buffer, bytes, count, window));
    memset(buffer, 0, bytes);
    printf("%.2f\n", measure(false, buffer, bytes, count, window));
    MPI_Win_unlock_all(window);
    if (memchr(buffer, 0, bytes) != NULL) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Win_free(&window);
  free(exposed);
  free(buffer);
}

int main(int argc, char** argv) {
  int rank = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int i = 1; i < argc; ++i) {
    int bytes = 0;
    int count = 0;
    if (sscanf(argv[i], "%d:%d", &bytes, &count) != 2 || bytes < 1 || count < 1) {
      fputs("usage: mpi_rma BYTES:COUNT...\n", stderr);
      MPI_Abort(MPI_COMM_WORLD, 2);
    }
    put_and_get(bytes, count, rank);
  }
  return MPI_Finalize();
}
