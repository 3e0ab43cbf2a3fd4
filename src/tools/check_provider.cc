// Whether a job would get the provider: its settings, and libfabric's search for it.
#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>
#include <unistd.h>

#include "base/error.h"
#include "config/alias.h"
#include "config/settings_text.h"
#include "observe/trace.h"
#include "tools/doctor_report.h"
#include "tools/files.h"
#include "tools/probe.h"
#include "tools/run/installation.h"
#include "tools/text.h"
#include "tools/trial_domain.h"

namespace pinion {
namespace {

std::vector<std::string> settings_in_force() {
  std::vector<std::string> found;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string name = lower_case(text.substr(0, text.find('=')));
    const auto is_it = [&name](const SettingDescription& setting) {
      return name == std::string("fi_pinion_") + setting.name || name == std::string("fi_mr_") + setting.name;
    };
    if (name == "fi_mr_cache_monitor" || std::ranges::any_of(setting_descriptions(), is_it)) {
      found.emplace_back(*entry);
    }
  }
  return found;
}

void check_trace(const std::string& path, DoctorReport& report) try {
  check_trace_path(path);
  if (path.find("%p") == std::string::npos) {
    report.add(Severity::note, "settings", "FI_PINION_TRACE gives every rank the same file name.",
               "Put %h and %p in it.");
  }
} catch (const Error& error) {
  report.add(Severity::problem, "settings", std::string(error.what()) + ".",
             "Name a new file in a directory that you may write to on every node, such as /tmp/job.%h.%p.");
}

void check_selection(DoctorReport& report) {
  const std::string filter = variable("FI_PROVIDER");
  const bool negated = filter.starts_with('^');
  const std::vector<std::string> names = split(lower_case(filter.substr(negated ? 1 : 0)), ',');
  const std::string own = provider_alias().empty() ? "pinion" : provider_alias();
  const bool named = std::ranges::count(names, own) > 0;
  if (!filter.empty() && named == negated) {
    report.add(Severity::problem, "provider",
               fmt::format("FI_PROVIDER={} hides Pinion from the job.", filter), "export FI_PROVIDER=" + own);
  } else if (!named) {
    report.add(Severity::note, "provider", "libfabric prefers its own providers unless it is told otherwise.",
               "export FI_PROVIDER=" + own);
  }
}

std::string loaded_plugin() {
  std::string path;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* result) {
        if (!std::string_view(library->dlpi_name).ends_with(plugin_name)) return 0;
        *static_cast<std::string*>(result) = library->dlpi_name;
        return 1;
      },
      &path);
  return path;
}

// libfabric says nothing about a provider that it could not load. Empty if none is there to load.
std::string load_error() {
  for (std::string entry : split(variable("FI_PROVIDER_PATH"), ':')) {
    if (entry.starts_with('@')) entry.erase(0, 1);
    const std::string path = entry + plugin_name;
    if (!exists(path)) continue;
    const ProbeResult result = Probe([&path]() -> std::string {
                                 return dlopen(path.c_str(), RTLD_NOW) == nullptr ? dlerror() : "";
                               }).wait();
    if (!result.text.empty()) return result.text;
  }
  return {};
}

void report_missing(const std::string& library, DoctorReport& report) {
  if (const std::string error = load_error(); !error.empty()) {
    report.add(Severity::problem, "provider", fmt::format("{} cannot load the provider: {}.", library, error),
               "Install the library that is named, or rebuild Pinion against this node's libfabric.");
    return;
  }
  const std::string path = variable("FI_PROVIDER_PATH");
  const std::string directory = provider_directory();
  report.add(Severity::problem, "provider",
             fmt::format("{} does not find libpinion-fi.so in {}.", library,
                         path.empty() ? "its own directory" : "FI_PROVIDER_PATH=" + path),
             directory.empty()
                 ? "Install Pinion, and set FI_PROVIDER_PATH to the directory of libpinion-fi.so."
                 : "export FI_PROVIDER_PATH=" + shell_word(directory));
}

// The answer is the plugin's path, or empty if libfabric did not load it.
ProbeResult ask_for_provider(uint32_t api_version) {
  return Probe([api_version] {
           // A device that these name wrongly has a finding of its own.
           set_variable("FI_PINION_LINK", "local");
           set_variable("FI_PINION_DEVICE", nullptr);
           try {
             find_provider(api_version);
           } catch (const Error&) {
             if (!loaded_plugin().empty()) throw;
           }
           return loaded_plugin();
         })
      .wait();
}

}  // namespace

bool check_settings(Settings& settings, DoctorReport& report) {
  for (const std::string& complaint : misspelt_settings())
    report.add(Severity::warning, "settings", complaint);
  std::vector<std::string> refusals;
  settings = read_valid_settings(refusals);
  for (const std::string& refusal : refusals) {
    report.add(Severity::problem, "settings", refusal + ".",
               "Correct it or unset it, then run the doctor again: it cannot try the provider until then.");
  }
  if (refusals.empty()) {
    const std::vector<std::string> set = settings_in_force();
    report.add(Severity::ok, "settings", set.empty() ? "All have their defaults." : joined(set, " "));
  }
  if (!settings.trace_path.empty()) check_trace(settings.trace_path, report);
  return refusals.empty();
}

bool check_provider(DoctorReport& report) {
  const ProbeResult result = ask_for_provider(fi_version());
  const std::string library = fmt::format("libfabric {}.{}", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
  if (!result.ok && ask_for_provider(FI_VERSION(1, 5)).ok) {
    report.add(Severity::problem, "provider",
               fmt::format("{} offers Pinion only at older API versions, so a program that asks for the "
                           "library's own, as MPICH does, will not find it.",
                           library),
               "Upgrade Pinion, or run the job with an older libfabric.");
  } else if (!result.ok) {
    report.add(Severity::problem, "provider",
               fmt::format("{} offers no endpoint: {}.", library, result.reason()),
               "`FI_LOG_LEVEL=info fi_info -p pinion` gives the reason.");
  } else if (result.text.empty()) {
    report_missing(library, report);
  } else {
    report.add(Severity::ok, "provider", fmt::format("{} loads {}", library, result.text));
    check_selection(report);
  }
  return result.ok && !result.text.empty();
}

}  // namespace pinion
