// A program for one node, which shares a window among all ranks without asking who can share memory.
#include <mpi.h>
#include <stdio.h>

int main(int argc, char** argv) {
  int rank, unit, *own, *first;
  MPI_Aint bytes;
  MPI_Win window;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Win_allocate_shared(sizeof *own, sizeof *own, MPI_INFO_NULL, MPI_COMM_WORLD, &own, &window);
  *own = rank + 100;
  MPI_Win_fence(0, window);
  MPI_Win_shared_query(window, 0, &bytes, &unit, &first);
  printf("rank %d sees %d\n", rank, *first);
  MPI_Win_free(&window);
  return MPI_Finalize();
}
