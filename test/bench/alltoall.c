/* Prints the nanoseconds of one MPI_Alltoall for each BYTES:COUNT argument. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static double measure(int bytes, int count, int rank, int ranks) {
  const size_t total = (size_t)bytes * ranks;
  char* out = malloc(total);
  char* in = calloc(total, 1);
  if (out == NULL || in == NULL) MPI_Abort(MPI_COMM_WORLD, 1);
  memset(out, rank + 1, total);

  double start = 0;
  for (int round = -1 - count / 10; round < count; ++round) {
    if (round == 0) start = MPI_Wtime();
    MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
  }
  const double seconds = MPI_Wtime() - start;

  for (size_t at = 0; at < total; ++at) {
    if (in[at] != (char)(at / bytes + 1)) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  free(out);
  free(in);
  return seconds * 1e9 / count;
}

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (int i = 1; i < argc; ++i) {
    int bytes = 0;
    int count = 0;
    if (sscanf(argv[i], "%d:%d", &bytes, &count) != 2 || bytes < 1 || count < 1) {
      fputs("usage: alltoall BYTES:COUNT...\n", stderr);
      MPI_Abort(MPI_COMM_WORLD, 2);
    }
    const double nanoseconds = measure(bytes, count, rank, ranks);
    if (rank == 0) printf("%.2f\n", nanoseconds);
  }
  return MPI_Finalize();
}
