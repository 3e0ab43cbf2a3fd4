// The demonstration: two ranks bounce messages, and rank 0 prints latency and bandwidth.
#include <mpi.h>
#include <stdio.h>
#include <string.h>

static char buffer[4 << 20];

static double one_way_seconds(int rank, int bytes, int rounds) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int round = 0; round < rounds; round++) {
    if (rank == 0) MPI_Send(buffer, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(buffer, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(buffer, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
  }
  return (MPI_Wtime() - start) / rounds / 2;
}

// The best of as many batches as fit in a fixed time, so that a slow link does not take longer.
static double best_one_way_seconds(int rank, int bytes) {
  const double end = MPI_Wtime() + 0.3;
  double best = 1e9;
  for (int again = 1; again;) {
    const double seconds = one_way_seconds(rank, bytes, bytes <= 4096 ? 200 : 5);
    if (seconds < best) best = seconds;
    again = MPI_Wtime() < end;
    MPI_Bcast(&again, 1, MPI_INT, 0, MPI_COMM_WORLD);
  }
  return best;
}

int main(void) {
  const int sizes[] = {8, 4096, 65536, 1 << 20, sizeof buffer};
  int rank, ranks;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks != 2) {
    fputs("pingpong needs exactly two ranks\n", stderr);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  memset(buffer, 1, sizeof buffer);
  if (rank == 0) printf("%10s %14s %18s\n", "bytes", "latency (us)", "bandwidth (MB/s)");
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
    const double seconds = best_one_way_seconds(rank, sizes[i]);
    if (rank == 0) printf("%10d %14.2f %18.1f\n", sizes[i], seconds * 1e6, sizes[i] / seconds / 1e6);
  }
  MPI_Finalize();
  return 0;
}
