#include "tools/check/invitation.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>

#include "base/error.h"
#include "base/os/system.h"
#include "tools/check/connection.h"
#include "tools/files.h"
#include "tools/text.h"

namespace pinion::check {
namespace {

// Sends one line of PMI-1, and returns the value of `wanted` in the answer.
std::string ask_launcher(int launcher, const std::string& request, const std::string& wanted,
                         uint64_t deadline_ns) {
  if (!write_all(launcher, request + "\n")) cannot("write to the launcher");
  std::string answer;
  for (char c = 0; c != '\n'; answer += c == '\n' ? ' ' : c) {
    pollfd readable{launcher, POLLIN};
    if (poll(&readable, 1, milliseconds_until(deadline_ns)) <= 0 || ::read(launcher, &c, 1) != 1)
      throw Error(ETIMEDOUT, "the launcher did not answer `" + request + "`: has every rank started?");
  }
  std::string value;
  for (const std::string& field : split(answer, ' ')) {
    if (field.starts_with("rc=") && field != "rc=0") throw Error(EPROTO, "the launcher answered " + answer);
    if (field.starts_with(wanted + "=")) value = field.substr(wanted.size() + 1);
  }
  return value;
}

}  // namespace

Noticeboard::Noticeboard(const JobPlace& place, const std::string& directory, uint64_t deadline_ns)
    : deadline_ns_(deadline_ns) {
  const std::optional<uint64_t> launcher = first_number(variable("PMI_FD"));
  if (launcher && place.launcher != LauncherKind::open_mpi) {
    launcher_ = static_cast<int>(*launcher);
    return;
  }
  if (place.job.empty())
    throw Error(EINVAL, "this launcher does not name its jobs: use --serve and --connect");
  const std::string folder = !directory.empty()          ? directory
                             : !variable("HOME").empty() ? variable("HOME")
                                                         : ".";
  path_ = folder + "/.pinion-check-" + place.job;
}

Noticeboard::~Noticeboard() {
  if (posted_) unlink(path_.c_str());
}

// Every rank calls it once. The first passes the text, and all get it.
std::string Noticeboard::through_launcher(const std::string& text) const {
  const auto ask = [this](const std::string& request, const char* wanted = "cmd") {
    return ask_launcher(launcher_, request, wanted, deadline_ns_);
  };
  ask("cmd=init pmi_version=1 pmi_subversion=1");
  const std::string entry = fmt::format("kvsname={} key=pinion-check", ask("cmd=get_my_kvsname", "kvsname"));
  if (!text.empty()) ask(fmt::format("cmd=put {} value={}", entry, text));
  ask("cmd=barrier_in");
  std::string value = ask("cmd=get " + entry, "value");
  ask("cmd=finalize");
  return value;
}

void Noticeboard::post(const Invitation& invitation) {
  const std::string text = joined({invitation.key, invitation.port, joined(invitation.hosts, ",")}, ",");
  if (launcher_ >= 0) {
    through_launcher(text);
    return;
  }
  std::string draft = path_ + ".XXXXXX";
  FileDescriptor file(mkostemp(draft.data(), O_CLOEXEC));
  posted_ = file && write_all(file.get(), text) && close(file.release()) == 0 &&
            rename(draft.c_str(), path_.c_str()) == 0;
  if (posted_) return;
  const Error error(errno, fmt::format("cannot write {}: {}. {}", path_, error_text(errno), advice()));
  unlink(draft.c_str());
  throw Error(error);
}

std::optional<Invitation> Noticeboard::read() {
  std::string text;
  if (launcher_ >= 0) {
    if (from_launcher_.empty()) from_launcher_ = through_launcher("");
    text = from_launcher_;
  } else {
    // Opening the directory makes NFS forget that the file was not there.
    const FileDescriptor directory(open(directory_of(path_).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    const FileDescriptor file(open(path_.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    struct stat status {};
    if (file && fstat(file.get(), &status) == 0 && status.st_uid == geteuid()) text = read_text(file.get());
  }
  const std::vector<std::string> parts = split(text, ',');
  if (parts.size() < 3) return std::nullopt;
  return Invitation{parts[0], parts[1], {parts.begin() + 2, parts.end()}};
}

std::string Noticeboard::advice() const {
  if (launcher_ >= 0) return {};
  return fmt::format("The ranks meet through a file in {}; --directory names another that all nodes share.",
                     directory_of(path_));
}

}  // namespace pinion::check
