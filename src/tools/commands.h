// The subcommands, as main calls them. Each throws Error for input that it cannot read.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace pinion {

enum class ExitCode : uint8_t { success = 0, problem = 1, usage = 2, bad_input = 3 };

struct DoctorOptions {
  bool json = false;
  bool brief = false;
  bool exit_zero = false;
};

struct StatOptions {
  std::optional<pid_t> pid;
  bool json = false;
  bool prometheus = false;
  bool watch = false;
  double interval_s = 1;
};

struct TraceOptions {
  std::string path;
  std::string perfetto_path;
  bool json = false;
};

// Intel MPI counts as MPICH.
enum class Mpi : uint8_t { any, open_mpi, mpich, none };

struct RunOptions {
  std::optional<Mpi> mpi;
  std::vector<std::string> command;
};

enum class EnvFormat : uint8_t { sh, csh, tcl, lua };

struct EnvOptions {
  Mpi mpi = Mpi::any;
  EnvFormat format = EnvFormat::sh;
};

struct CheckOptions {
  std::optional<uint32_t> serve;  // how many processes take part, the server among them
  std::string listen;
  std::string connect;
  std::string directory;
  uint32_t pairs = 32;  // for each node
  uint32_t deadline_s = 300;
  uint32_t timeout_s = 10;
  uint32_t min_rate_percent = 25;
  std::string report_path;
  bool json = false;
};

// Returns the command's own status, whatever that is.
ExitCode run_job(const RunOptions& options);
ExitCode run_env(const EnvOptions& options);
ExitCode run_check(const CheckOptions& options);
ExitCode run_doctor(const DoctorOptions& options);
ExitCode run_stat(const StatOptions& options);
ExitCode run_trace(const TraceOptions& options);

}  // namespace pinion
