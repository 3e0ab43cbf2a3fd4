// Two MPI ranks bounce GPU buffers, and check every size's bytes. Rank 0 prints each size with the median
// one-way time in microseconds.
//
//   pingpong MAX_BYTES SECONDS_FOR_EACH_SIZE [host]
//
// With `host` the buffers are the host's, and the fake driver must see no call while they travel.
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "test/gpu/driver.h"

namespace pinion::test {
namespace {

int rank = 0;

void bounce(const Allocation& out, const Allocation& in, int bytes) {
  if (rank == 0) MPI_Send(out.data(), bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
  MPI_Recv(in.data(), bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Send(out.data(), bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

std::vector<uint8_t> pattern(size_t bytes, int sender) {
  std::vector<uint8_t> all(bytes);
  for (size_t index = 0; index < bytes; ++index)
    all[index] = static_cast<uint8_t>((index + bytes) % 251 + sender);
  return all;
}

double median_one_way_us(const Allocation& out, const Allocation& in, int bytes, double seconds) {
  constexpr int batch = 5;
  std::vector<double> samples;
  const double end = MPI_Wtime() + seconds;
  for (int again = 1; again != 0;) {
    const double start = MPI_Wtime();
    for (int round = 0; round < batch; ++round) bounce(out, in, bytes);
    samples.push_back((MPI_Wtime() - start) / batch / 2 * 1e6);
    again = MPI_Wtime() < end ? 1 : 0;
    MPI_Bcast(&again, 1, MPI_INT, 0, MPI_COMM_WORLD);
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

void run(size_t max_bytes, double seconds, Place place) {
  for (size_t bytes = 8; bytes <= max_bytes; bytes *= 2) {
    const Allocation out(place, bytes);
    const Allocation in(place, bytes);
    out.put(pattern(bytes, rank));
    check(driver().context_synchronize());
    const uint64_t calls = place == Place::host ? fake().calls.load() : 0;
    bounce(out, in, static_cast<int>(bytes));
    if (in.get() != pattern(bytes, 1 - rank)) throw std::runtime_error("wrong bytes arrived");
    const double us = median_one_way_us(out, in, static_cast<int>(bytes), seconds);
    if (place == Place::host && fake().calls != calls)
      throw std::runtime_error("host messages called the driver");
    if (rank == 0) std::printf("%zu %.2f\n", bytes, us);
  }
}

}  // namespace
}  // namespace pinion::test

int main(int count, char** arguments) try {
  using namespace pinion::test;
  if (count < 3) throw std::runtime_error("usage: pingpong MAX_BYTES SECONDS_FOR_EACH_SIZE [host]");
  // Each rank has a GPU of its own if there are two.
  int gpus = 0;
  const char* local_rank = std::getenv("OMPI_COMM_WORLD_LOCAL_RANK");
  check(driver().init(0));
  check(driver().device_count(&gpus));
  use_gpu(local_rank != nullptr ? std::atoi(local_rank) % gpus : 0);
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  run(std::strtoull(arguments[1], nullptr, 10), std::strtod(arguments[2], nullptr),
      count > 3 ? Place::host : Place::ordinary);
  MPI_Finalize();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "pingpong: %s\n", error.what());
  return 1;
}
