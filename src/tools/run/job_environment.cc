#include "tools/run/job_environment.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"
#include "config/alias.h"
#include "tools/files.h"
#include "tools/run/installation.h"
#include "tools/text.h"

namespace pinion {
namespace {

using Rule = JobVariable::Rule;
using Variables = std::vector<JobVariable>;

void add_open_mpi(Variables& variables, const std::string& provider) {
  const std::string mrecv = mrecv_library();
  if (mrecv.empty()) throw Error(ENOENT, "libpinion-mrecv.so is missing: install Pinion again");
  if (mrecv.find_first_of(" :") != std::string::npos) {
    throw Error(EINVAL, "LD_PRELOAD cannot name " + mrecv +
                            ", which Open MPI needs: install Pinion in a path without spaces or colons");
  }
  variables.insert(variables.end(),
                   {{"OMPI_MCA_pml", "cm"},
                    {"OMPI_MCA_mtl", "ofi"},
                    {"OMPI_MCA_osc", "sm,rdma"},  // only sm makes shared windows
                    {"OMPI_MCA_btl", "self,ofi"},
                    {"OMPI_MCA_osc_rdma_btls", "ofi"},
                    {"OMPI_MCA_opal_common_ofi_provider_include", provider},
                    {"LD_PRELOAD", mrecv, Rule::add_to_list},
                    // Or a program built with AddressSanitizer would refuse to start after a preload.
                    {"ASAN_OPTIONS", "verify_asan_link_order=0", Rule::add_to_list}});
}

// Other launchers pass on the whole environment. These two lists, unlike mca_base_env_list, go with -x.
void add_forwarding(Variables& variables, std::vector<std::string> names) {
  for (const JobVariable& each : variables) {
    if (!each.name.starts_with("OMPI_") && !each.name.starts_with("MPIR_") &&
        !each.name.starts_with("I_MPI_"))
      names.push_back(each.name);
  }
  const std::string site_list = "OMPI_MCA_mca_base_env_list";
  const bool site_has_list = !variable(site_list.c_str()).empty();
  const std::string delimiter = site_has_list ? variable("OMPI_MCA_mca_base_env_list_delimiter") : "";
  const char separator = delimiter.empty() ? ';' : delimiter[0];
  variables.push_back({site_has_list ? site_list : site_list + "_internal",
                       with_entries("", joined(names, {&separator, 1}), separator), Rule::add_to_list,
                       separator});
  std::erase_if(names, [](const std::string& name) { return name.starts_with("FI_"); });
  names.insert(names.begin(), {"OMPI_*", "OPAL_*", "FI_*"});
  variables.push_back({"PMIX_MCA_pmdl_ompi_include_envars", joined(names, ","), Rule::add_to_list, ','});
}

}  // namespace

std::string with_entries(std::string existing, const std::string& list, char separator) {
  for (const std::string& entry : split(list, separator)) {
    if (std::ranges::count(split(existing, separator), entry) > 0) continue;
    if (!existing.empty()) existing += separator;
    existing += entry;
  }
  return existing;
}

std::string JobVariable::merged() const {
  const std::string existing = variable(name.c_str());
  if (rule == Rule::add_to_list) return with_entries(existing, value, separator);
  return rule == Rule::if_unset && !existing.empty() ? existing : value;
}

std::vector<std::string> fabric_variables() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("FI_")) names.emplace_back(text.substr(0, text.find('=')));
  }
  return names;
}

Variables job_environment(Mpi mpi, std::vector<std::string> also_forwarded) {
  const std::string directory = provider_directory();
  if (directory.empty()) throw Error(ENOENT, "libpinion-fi.so is missing: install Pinion again");
  const std::string provider = provider_alias().empty() ? "pinion" : provider_alias();
  const auto wanted = [mpi](Mpi one) { return mpi == one || mpi == Mpi::any; };

  Variables variables{{"FI_PROVIDER", provider}, {"FI_PROVIDER_PATH", directory}};
  // MPI lets no program look at a word before the write to it has completed. OpenSHMEM does.
  if (mpi != Mpi::none) variables.push_back({"FI_PINION_REPEAT_WRITES", "yes", Rule::if_unset});
  if (wanted(Mpi::open_mpi)) add_open_mpi(variables, provider);
  if (wanted(Mpi::mpich)) {
    variables.push_back({"MPIR_CVAR_CH4_NETMOD", "ofi"});
    variables.push_back({"MPIR_CVAR_NOLOCAL", "1", Rule::if_unset});
    variables.push_back({"I_MPI_FABRICS", "ofi"});
    variables.push_back({"I_MPI_OFI_PROVIDER", provider});
  }
  if (mpi != Mpi::mpich) add_forwarding(variables, std::move(also_forwarded));
  return variables;
}

}  // namespace pinion
