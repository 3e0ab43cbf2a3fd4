// How the ranks of a launched job learn where the first one listens, and the key that lets them in.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/job_place.h"

namespace pinion::check {

struct Invitation {
  std::string key;
  std::string port;
  std::vector<std::string> hosts;  // its name, and then its addresses
};

// Through the launcher where that speaks PMI-1, as MPICH's and Flux do. Otherwise through a file that only
// this user can read, in a directory that all nodes share. Its calls throw Error.
class Noticeboard {
 public:
  // An empty `directory` means the home directory.
  Noticeboard(const JobPlace& place, const std::string& directory, uint64_t deadline_ns);
  Noticeboard(const Noticeboard&) = delete;
  Noticeboard& operator=(const Noticeboard&) = delete;
  ~Noticeboard();

  void post(const Invitation& invitation);
  // Empty while there is none. A file may be left from an earlier job, so ask again if it leads nowhere.
  std::optional<Invitation> read();
  // For an error message.
  [[nodiscard]] std::string advice() const;

 private:
  std::string through_launcher(const std::string& text) const;

  uint64_t deadline_ns_;
  int launcher_ = -1;
  std::string from_launcher_;
  std::string path_;
  bool posted_ = false;
};

}  // namespace pinion::check
