// `pinion env`: the environment of `pinion run`, for a shell or a module file.
#include <fmt/core.h>

#include <boost/algorithm/string/replace.hpp>

#include "tools/commands.h"
#include "tools/run/job_environment.h"
#include "tools/text.h"

namespace pinion {
namespace {

std::string tcl_word(std::string_view text) { return double_quoted(text, "$[]"); }

// A shell reads its lines at once, and a module file is loaded later into some other environment.
std::string statement(const JobVariable& each, EnvFormat format) {
  const bool list = each.rule == JobVariable::Rule::add_to_list;
  switch (format) {
    case EnvFormat::sh:
      return fmt::format("export {}={};", each.name, shell_word(each.merged()));
    case EnvFormat::csh:
      return fmt::format("setenv {} {};", each.name,
                         boost::replace_all_copy(shell_word(each.merged()), "!", "\\!"));
    case EnvFormat::tcl:
      return list
                 ? fmt::format("append-path -d \"{}\" {} {}", each.separator, each.name, tcl_word(each.value))
                 : fmt::format("setenv {} {}", each.name, tcl_word(each.value));
    case EnvFormat::lua:
      return list ? fmt::format(R"(append_path("{}", {}, "{}"))", each.name, double_quoted(each.value),
                                each.separator)
                  : fmt::format(R"(setenv("{}", {}))", each.name, double_quoted(each.value));
  }
  return {};
}

}  // namespace

ExitCode run_env(const EnvOptions& options) {
  const bool for_shell = options.format == EnvFormat::sh || options.format == EnvFormat::csh;
  std::string text = options.format == EnvFormat::tcl ? "#%Module\n" : "";
  for (const JobVariable& each :
       job_environment(options.mpi, for_shell ? fabric_variables() : std::vector<std::string>{})) {
    text += statement(each, options.format) + "\n";
  }
  print_out(text);
  return ExitCode::success;
}

}  // namespace pinion
