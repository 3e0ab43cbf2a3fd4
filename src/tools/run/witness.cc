#include "tools/run/witness.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/job_place.h"
#include "base/os/system.h"
#include "tools/files.h"
#include "tools/text.h"

namespace pinion {
namespace {

// The path of a library whose file name starts like that.
void find_library(const std::string& maps, const char* start, std::string& path) {
  const size_t name = maps.find(std::string("/") + start);
  if (name == std::string::npos) return;
  const size_t first = maps.find('/', maps.rfind('\n', name) + 1);
  path = maps.substr(first, maps.find('\n', name) - first);
}

bool is_rank_of_run(const std::string& pid, const std::string& run) {
  const std::string environment = '\0' + read_long_text("/proc/" + pid + "/environ");
  const auto value_of = [&environment](const char* name) {
    const std::string start = '\0' + std::string(name) + '=';
    const size_t place = environment.find(start);
    return std::string(place != std::string::npos ? environment.c_str() + place + start.size() : "");
  };
  return value_of(run_variable) == run && job_place(value_of);
}

// An option that outranks the environment and takes the job elsewhere. Empty if there is none.
std::string overriding_option(const std::vector<std::string>& command) {
  const auto word = [&command](size_t index) { return index < command.size() ? command[index] : ""; };
  for (size_t index = 1; index < command.size(); ++index) {
    const std::string& option = command[index];
    const std::string name = word(index + 1), value = word(index + 2);
    const auto changes = [&](const char* parameter, const char* wanted) {
      return name == parameter && value != wanted;
    };
    if ((option.ends_with("mca") && (changes("pml", "cm") || changes("mtl", "ofi"))) ||
        (option.ends_with("env") &&
         (changes("FI_PROVIDER", "pinion") || changes("MPIR_CVAR_CH4_NETMOD", "ofi"))))
      return joined({option, name, value}, " ");
    if ((option.starts_with("FI_PROVIDER=") && option != "FI_PROVIDER=pinion") ||
        option.ends_with("envnone") ||
        (option.starts_with("--export=") && !option.starts_with("--export=ALL")))
      return option;
  }
  return {};
}

}  // namespace

Witness::Witness()
    : name_(fmt::format("{:016x}", random_u64())),
      socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  const sockaddr_un address = run_socket_address(name_.c_str());
  const int on = 1;
  if (!socket_ || setsockopt(socket_.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on) != 0 ||
      bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    cannot("open a socket for the ranks' reports");
  }
}

void Witness::read_reports() {
  // Bounded, so that a flood cannot keep signals waiting.
  for (int count = 0; count < 1024; ++count) {
    RunEvent event{};
    iovec data{&event, sizeof event};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> control{};
    msghdr message{
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
    if (recvmsg(socket_.get(), &message, 0) < 0) return;
    const cmsghdr* header = CMSG_FIRSTHDR(&message);
    if (header == nullptr || header->cmsg_type != SCM_CREDENTIALS) continue;
    ucred sender{};
    std::memcpy(&sender, CMSG_DATA(header), sizeof sender);
    if (sender.uid != getuid() || used_) continue;
    reports_[sender.pid] = event;
    used_ = event == RunEvent::used;
  }
}

void Witness::look_at_ranks() {
  for (const std::string& entry : list_directory("/proc")) {
    if (!first_number(entry) || !is_rank_of_run(entry, name_)) continue;
    saw_rank_ = true;
    const std::string maps = read_long_text("/proc/" + entry + "/maps");
    find_library(maps, "libmpi", mpi_library_);
    find_library(maps, "libfabric.so", fabric_library_);
  }
}

std::string Witness::cause() const {
  if (std::ranges::any_of(reports_, [](const auto& report) { return report.second == RunEvent::unused; })) {
    return "Endpoints were opened, but nothing went through them: the program did not communicate, or its "
           "library kept the traffic to itself.";
  }
  if (has_reports()) {
    return "libfabric loaded it, but no endpoint was opened. Run `pinion doctor` under the same launcher; "
           "FI_LOG_LEVEL=info says why a request was refused.";
  }
  if (!fabric_library_.empty()) {
    return fmt::format("{} did not load it. Run `pinion doctor` under the same launcher.", fabric_library_);
  }
  if (!mpi_library_.empty()) {
    return fmt::format(
        "{} did not load libfabric. Use an Open MPI built --with-ofi, or an MPICH built with "
        "ch4:ofi and a shared libfabric.",
        mpi_library_);
  }
  return saw_rank_ ? "The program was not seen to load MPI or libfabric."
                   : "No rank was seen here, and other nodes cannot be seen. With FI_PINION_STATS=yes, each "
                     "rank that uses Pinion says so.";
}

std::string Witness::complaint(const std::vector<std::string>& command) const {
  // A process that ended without closing its endpoints has not told its traffic.
  const auto left_open = [](const auto& report) { return report.second == RunEvent::opened; };
  if (used_ || std::ranges::any_of(reports_, left_open)) return {};
  const std::string option = overriding_option(command);
  return fmt::format(
      "no rank on {} used Pinion. {}", host_name(),
      option.empty() ? cause() : "`" + option + "` overrides what `pinion run` sets: leave it out.");
}

}  // namespace pinion
