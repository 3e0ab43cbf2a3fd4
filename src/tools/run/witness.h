// Learns whether the processes of a job on this node used Pinion, and if none did, why not.
#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "base/os/file_descriptor.h"
#include "observe/run_report.h"

namespace pinion {

class Witness {
 public:
  // Throws Error.
  Witness();

  // What the job's run_variable must hold.
  [[nodiscard]] const std::string& name() const { return name_; }
  // Readable when the provider has reported something.
  [[nodiscard]] int descriptor() const { return socket_.get(); }

  void read_reports();
  // Notes which libraries the ranks have loaded. Only needed until the first report.
  void look_at_ranks();
  [[nodiscard]] bool has_reports() const { return !reports_.empty(); }

  // Empty if Pinion was used.
  [[nodiscard]] std::string complaint(const std::vector<std::string>& command) const;

 private:
  [[nodiscard]] std::string cause() const;

  std::string name_;
  FileDescriptor socket_;
  std::map<pid_t, RunEvent> reports_;  // the latest of each process
  bool used_ = false;
  bool saw_rank_ = false;
  std::string mpi_library_, fabric_library_;
};

}  // namespace pinion
