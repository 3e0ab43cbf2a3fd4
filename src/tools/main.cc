// The command line of `pinion`.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <charconv>

#include "tools/commands.h"
#include "tools/run/mpi_installation.h"
#include "tools/text.h"

namespace pinion {
namespace {

constexpr const char* json_help = "Print the report as JSON";

// CLI11 would read 010 as octal, and so show the wrong process.
pid_t parse_pid(const std::string& text) {
  pid_t pid = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), pid);
  if (error == std::errc{} && stop == text.data() + text.size() && pid > 0) return pid;
  throw CLI::ValidationError("'" + text + "' is not a process id; `pinion stat` alone lists them");
}

// CLI::Range would let NaN through.
std::string check_interval(const std::string& text) {
  const double seconds = std::strtod(text.c_str(), nullptr);
  return seconds >= 0.01 && seconds <= 86400 ? "" : "give a number of seconds from 0.01 to 86400";
}

// An option whose value is one of `words`, which are in the order of the enumeration.
template <class Enum>
void add_choice(CLI::App& command, const char* name, const std::vector<std::string>& words, auto& result,
                const char* help) {
  const auto read = [name, words, &result](const std::string& text) {
    const auto found = std::ranges::find(words, CLI::detail::to_lower(text));
    if (found == words.end()) throw CLI::ValidationError(name, "give one of " + joined(words));
    result = static_cast<Enum>(found - words.begin());
  };
  command.add_option_function<std::string>(name, read, help)->type_name(joined(words, "|"));
}

void add_mpi(CLI::App& command, auto& result) {
  add_choice<Mpi>(command, "--mpi", {"any", "openmpi", "mpich", "none"}, result,
                  "The MPI to set variables for; Intel MPI counts as mpich");
}

void add_run(CLI::App& app, RunOptions& options) {
  CLI::App* command = app.add_subcommand("run", "Run a launch line so that its MPI uses Pinion");
  add_mpi(*command, options.mpi);
  command->footer("The launch line follows, as in: pinion run -- mpirun -n 4 ./program");
}

void add_env(CLI::App& app, EnvOptions& options) {
  CLI::App* command = app.add_subcommand("env", "Print the environment that `run` sets");
  add_mpi(*command, options.mpi);
  add_choice<EnvFormat>(*command, "--format", {"sh", "csh", "tcl", "lua"}, options.format,
                        "For a shell (default sh), or a module file");
  command->footer("In a shell: eval \"$(pinion env)\"");
}

// Moves the launch line of `run` out of `words`, so that none of it is read as our own options.
std::vector<std::string> take_launch_line(std::vector<std::string>& words) {
  if (words.size() < 2 || words[1] != "run") return {};
  auto end = words.begin() + 2;
  while (end != words.end() && *end != "--" && (end->starts_with('-') || end[-1] == "--mpi")) ++end;
  std::vector<std::string> line(end != words.end() && *end == "--" ? end + 1 : end, words.end());
  words.erase(end, words.end());
  return line;
}

// A whole number, which may have `unit` after it.
CLI::Option* add_number(CLI::App& command, const char* name, const char* type, auto& result,
                        std::pair<uint32_t, uint32_t> range, const char* help, std::string_view unit = "") {
  const auto read = [name, range, unit, &result](const std::string& text) {
    uint32_t value = 0;
    const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || (*stop != '\0' && stop != unit) || value < range.first ||
        value > range.second) {
      throw CLI::ValidationError(
          name, "give a whole number from " + count_text(range.first) + " to " + count_text(range.second));
    }
    result = value;
  };
  return command.add_option_function<std::string>(name, read, help)->type_name(type);
}

void add_check(CLI::App& app, CheckOptions& options) {
  CLI::App* command = app.add_subcommand("check", "Test data, safety and speed between the nodes of a job");
  command->add_flag("--json", options.json, json_help);
  command->add_option("--report", options.report_path, "Also write an HTML page to this file")
      ->type_name("FILE");
  add_number(*command, "--pairs", "N", options.pairs, {1, 100'000},
             "Take a sample if a node would be in more pairs than this (default 32)");
  add_number(*command, "--deadline", "SECONDS", options.deadline_s, {1, 86'400},
             "For the whole run (default 300)", "s");
  add_number(*command, "--timeout", "SECONDS", options.timeout_s, {1, 3600},
             "For any one operation (default 10)", "s");
  add_number(*command, "--min-rate", "PERCENT", options.min_rate_percent, {0, 100},
             "Fail a pair below this share of its port's rate (default 25)", "%");
  command->add_option("--directory", options.directory, "Where a launcher's ranks meet (default: home)")
      ->type_name("DIR");
  CLI::Option* serve = add_number(*command, "--serve", "N", options.serve, {2, 1'000'000},
                                  "Without a launcher: lead a run of N processes, this one included");
  CLI::Option* listen =
      command->add_option("--listen", options.listen, "Where the first process listens (default: everywhere)")
          ->type_name("[ADDRESS][:PORT]");
  command->add_option("--connect", options.connect, "Without a launcher: join the run that is served there")
      ->type_name("HOST:PORT")
      ->excludes(serve, listen, "--json", "--report");
  command->footer("Start it as a job, as in: pinion run -- mpirun -n 4 --map-by node pinion check");
}

void add_doctor(CLI::App& app, DoctorOptions& options) {
  CLI::App* command = app.add_subcommand("doctor", "Check this node before a job, and say how to cure it");
  CLI::Option* json = command->add_flag("--json", options.json, json_help);
  command->add_flag("--brief", options.brief, "Print one line for each host")->excludes(json);
  command->add_flag("--exit-zero", options.exit_zero,
                    "Exit with 0 despite problems, so that mpirun lets every host finish");
  command->footer("Run it under mpirun or srun to see the limits that a job really gets.");
}

void add_stat(CLI::App& app, StatOptions& options) {
  CLI::App* command =
      app.add_subcommand("stat", "List the jobs on this node, or show one process from outside");
  command->add_option_function<std::string>(
      "PID", [&options](const std::string& text) { options.pid = parse_pid(text); },
      "The process to show; without it, this user's are listed, and for root all");
  CLI::Option* json = command->add_flag("--json", options.json, json_help);
  CLI::Option* watch = command->add_flag("-w,--watch", options.watch, "Refresh until interrupted");
  command->add_option("-n,--interval", options.interval_s, "Seconds between refreshes (default 1)")
      ->check(check_interval)
      ->type_name("SECONDS")
      ->needs(watch);
  command->add_flag("--prometheus", options.prometheus, "Print Prometheus's text exposition format")
      ->excludes(json)
      ->excludes(watch);
}

void add_trace(CLI::App& app, TraceOptions& options) {
  CLI::App* command = app.add_subcommand("trace", "Explain a file recorded with FI_PINION_TRACE");
  command->add_option("FILE", options.path, "The trace to read")->required();
  command->add_flag("--json", options.json, json_help);
  command->add_option("--perfetto", options.perfetto_path, "Also write a timeline for Perfetto to this file")
      ->type_name("OUT");
}

ExitCode run(int argc, char** argv) {
  CLI::App app("Shows what the Pinion libfabric provider sees and does.", "pinion");
  app.set_version_flag("-V,--version", "pinion " PACKAGE_VERSION);
  app.require_subcommand(0, 1);
  std::vector<std::string> words(argv, argv + argc);
  RunOptions job{.command = take_launch_line(words)};
  EnvOptions env;
  CheckOptions check;
  DoctorOptions doctor;
  StatOptions stat;
  TraceOptions trace;
  add_run(app, job);
  add_env(app, env);
  add_check(app, check);
  add_doctor(app, doctor);
  add_stat(app, stat);
  add_trace(app, trace);
  // Which options exclude which is clutter in the help; an error says so where it matters.
  for (CLI::App* command : app.get_subcommands({})) {
    for (CLI::Option* option : command->get_options()) {
      option->option_text(
          option->get_type_name() == "TEXT" || option->get_expected() == 0 ? " " : option->get_type_name());
    }
  }
  app.footer(
      "Exit status: 0 success, 1 a problem was found, 2 wrong usage, 3 unreadable process or file.\n"
      "See pinion(1), and fi_pinion(7) for the settings.");
  try {
    app.parse(static_cast<int>(words.size()), argv);
    if (app.get_subcommands().empty())
      throw CLI::ValidationError("name a command: run, env, check, doctor, stat or trace");
    if (app.got_subcommand("run") && job.command.empty())
      throw CLI::ValidationError("give a launch line, as in `pinion run -- mpirun -n 4 ./program`");
  } catch (const CLI::Success&) {
    const bool version = app.get_version_ptr()->count() > 0;
    print_out(version ? app.version() + "\n" : app.help());
    return ExitCode::success;
  } catch (const CLI::ParseError& error) {
    print_error(std::string(error.what()) + " (see pinion --help)");
    return ExitCode::usage;
  }
  const std::string& command = app.get_subcommands().front()->get_name();
  if (command == "run") return run_job(job);
  if (command == "env") return run_env(env);
  if (command == "stat") return run_stat(stat);
  if (command == "trace") return run_trace(trace);
  use_libraries_of_mpi(words);
  return command == "check" ? run_check(check) : run_doctor(doctor);
}

}  // namespace
}  // namespace pinion

int main(int argc, char** argv) {
  try {
    return static_cast<int>(pinion::run(argc, argv));
  } catch (const std::exception& error) {
    pinion::print_error(error.what());
    return static_cast<int>(pinion::ExitCode::bad_input);
  }
}
