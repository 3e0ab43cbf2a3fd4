// `pinion check`: decides whether this process leads a run or joins one.
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/random.h>
#include <sys/resource.h>

#include <cerrno>
#include <list>

#include "base/error.h"
#include "base/os/system.h"
#include "tools/check/coordinator.h"
#include "tools/check/member.h"
#include "tools/check/report.h"
#include "tools/check/sockets.h"
#include "tools/commands.h"
#include "tools/files.h"
#include "tools/json.h"
#include "tools/probe.h"
#include "tools/run/installation.h"

namespace pinion::check {
namespace {

constexpr const char* key_variable = "PINION_CHECK_KEY";
// How long a member waits beyond the deadline for the verdict.
constexpr uint64_t grace_ns = 30 * second_ns;
constexpr useconds_t retry_us = 100'000;

struct Deadlines {
  uint64_t start_ns, join_ns, end_ns;
};

std::string new_key() {
  std::array<uint64_t, 2> words{};
  if (getrandom(words.data(), sizeof words, 0) != sizeof words) cannot("make a key");
  return fmt::format("{:016x}{:016x}", words[0], words[1]);
}

void allow_descriptors(uint32_t members) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur < uint64_t{members} + 32) {
    throw Error(EMFILE,
                fmt::format("{} are too many for `ulimit -n` of {}: raise it, or start one on each node",
                            counted(members, "process"), limit.rlim_cur));
  }
}

void gather(Coordinator& coordinator, const CheckOptions& options, const std::optional<JobPlace>& place,
            const Deadlines& deadlines) {
  Invitation invitation{.key = variable(key_variable)};
  const bool key_given = options.serve && !invitation.key.empty();
  if (!key_given) invitation.key = new_key();
  FileDescriptor listener = listen_on(parse_host_and_port(options.listen), invitation);
  std::optional<Noticeboard> board;
  if (options.serve) {
    const std::string& host = invitation.hosts[0];
    std::ignore = write_all(
        STDERR_FILENO,
        fmt::format("Waiting for {}. Start each with:\n  {}={} pinion check --connect {}\n",
                    counted(*options.serve - 1, "client"), key_variable, key_given ? "..." : invitation.key,
                    shell_word((host.find(':') != std::string::npos ? "[" + host + "]" : host) + ":" +
                               invitation.port)));
  } else {
    board.emplace(*place, options.directory, deadlines.join_ns).post(invitation);
  }
  coordinator.admit(std::move(listener), invitation.key, options.serve.has_value(), deadlines.join_ns);
}

ExitCode lead(const CheckOptions& options, const std::optional<JobPlace>& place, const Deadlines& deadlines) {
  // A path that cannot be written should not cost a whole run.
  FileDescriptor page;
  if (!options.report_path.empty()) {
    page.reset(open(options.report_path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (!page) cannot("write " + options.report_path);
  }
  const uint32_t processes = options.serve.value_or(place ? *place->size : 1);
  allow_descriptors(processes);
  Run run{.expected = std::max(processes, 2U), .min_rate_percent = options.min_rate_percent};
  Coordinator coordinator(run, deadlines.end_ns);

  // A process that is alone plays both sides.
  std::list<Probe> own_members;
  for (Member self = describe_self(0); self.rank < (processes == 1 ? 2 : 1); ++self.rank) {
    std::pair<Connection, Connection> ends = Connection::make_pair();
    own_members.emplace_back([&] { return take_part(ends.second, deadlines.end_ns + grace_ns).verdict; });
    coordinator.add(self, std::move(ends.first));
  }
  if (processes > 1) gather(coordinator, options, place, deadlines);
  coordinator.run_tests(options.pairs, options.timeout_s * second_ns);
  run.elapsed_ns = now_ns() - deadlines.start_ns;

  const Verdict verdict = judge(run);
  print_out(options.json ? check_json(run, verdict) : report_text(run, verdict, Style::of_stdout()));
  coordinator.dismiss(verdict.passed(), verdict.summary);
  if (page && !write_all(page.get(), report_html(run, verdict))) cannot("write " + options.report_path);
  return verdict.passed() ? ExitCode::success : ExitCode::problem;
}

// Throws Error: EACCES if it was refused.
Ending join_at(const HostAndPort& place, const Hello& hello, bool& joined_run) {
  Connection coordinator(connect_to(place));
  coordinator.send(encode(hello));
  const Message answer = coordinator.receive_by(now_ns() + grace_ns).value_or(Message{""});
  if (answer[0] == "refused") throw Error(EACCES, place.host + " refused this process: " + answer.back());
  if (answer[0] != "welcome") throw Error(EPROTO, place.host + " did not answer as `pinion check` does");
  joined_run = true;
  const uint64_t seconds = std::min<uint64_t>(first_number(answer.back()).value_or(0), INT32_MAX / 2000);
  return take_part(coordinator, now_ns() + seconds * second_ns + grace_ns);
}

ExitCode join_by_hand(const CheckOptions& options, const Deadlines& deadlines) {
  const HostAndPort place = parse_host_and_port(options.connect);
  if (place.host.empty() || place.port.empty())
    throw Error(EINVAL, "--connect needs HOST:PORT, as the server prints it");
  const Hello hello{variable(key_variable), PACKAGE_VERSION, describe_self(0)};
  if (hello.key.empty())
    throw Error(EINVAL, fmt::format("set {} to the key that the server prints", key_variable));
  for (bool joined_run = false;; usleep(retry_us)) {
    try {
      const Ending ending = join_at(place, hello, joined_run);
      print_out(ending.verdict + "\n");
      return ending.passed ? ExitCode::success : ExitCode::problem;
    } catch (const Error& error) {
      // The server may not have started yet.
      if (joined_run || error.code() != ECONNREFUSED || now_ns() > deadlines.join_ns) throw;
    }
  }
}

// A launcher ends the whole job when one rank fails, so only the first rank's status tells the verdict.
ExitCode join_job(const CheckOptions& options, const JobPlace& place, const Deadlines& deadlines) {
  Hello hello{"", PACKAGE_VERSION, describe_self(place.rank)};
  Noticeboard board(place, options.directory, deadlines.join_ns);
  std::string trouble = "no invitation came from the first rank. " + board.advice();
  for (bool joined_run = false; now_ns() < deadlines.join_ns; usleep(retry_us)) {
    const std::optional<Invitation> invitation = board.read();
    if (!invitation) continue;
    hello.key = invitation->key;
    for (const std::string& host : hosts_to_try(*invitation)) {
      // Each address behind a firewall costs a timeout, and there may be many.
      if (now_ns() >= deadlines.join_ns) break;
      try {
        join_at({host, invitation->port}, hello, joined_run);
        return ExitCode::success;
      } catch (const Error& error) {
        if (joined_run) {
          print_error(fmt::format("rank {} on {}: {}", place.rank, host_name(), error.what()));
          return ExitCode::success;
        }
        if (host == invitation->hosts[0] || error.code() == EACCES) trouble = error.what();
      }
    }
  }
  print_error(fmt::format("rank {} on {} could not join the check: {}", place.rank, host_name(), trouble));
  return ExitCode::success;
}

}  // namespace
}  // namespace pinion::check

pinion::ExitCode pinion::run_check(const CheckOptions& options) {
  if (variable("FI_PROVIDER_PATH").empty()) set_variable("FI_PROVIDER_PATH", provider_directory().c_str());
  const uint64_t now = now_ns(), span_ns = options.deadline_s * second_ns;
  const check::Deadlines deadlines{now, now + span_ns / 2, now + span_ns};
  if (!options.connect.empty()) return check::join_by_hand(options, deadlines);
  const std::optional<JobPlace> place = options.serve ? std::nullopt : own_job_place();
  if (place && !place->size)
    throw Error(EINVAL, "this launcher does not tell the job's size: use --serve and --connect");
  return place && place->rank != 0 ? check::join_job(options, *place, deadlines)
                                   : check::lead(options, place, deadlines);
}
