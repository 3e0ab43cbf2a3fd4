// Whether the MPI of a job here would reach for Pinion at all.
#include <fmt/core.h>

#include "tools/doctor_report.h"
#include "tools/files.h"
#include "tools/run/mpi_installation.h"
#include "tools/text.h"

namespace pinion {

void check_mpi(DoctorReport& report) {
  const MpiInstallation mpi = find_mpi();
  if (mpi.launcher.empty()) return;
  // Intel MPI opens libfabric only when it starts.
  if (mpi.libfabric.empty() && variable("I_MPI_ROOT").empty()) {
    report.add(mpi.started_us ? Severity::warning : Severity::note, "mpi",
               fmt::format("The MPI of {} links no libfabric, so its jobs cannot use Pinion.", mpi.launcher),
               "Use an Open MPI built --with-ofi, or an MPICH built with ch4:ofi and a shared libfabric.");
    return;
  }
  if (!mpi.own_libraries.empty()) {
    report.add(Severity::warning, "mpi",
               fmt::format("Jobs use {}, which the doctor could not load.", joined(mpi.own_libraries)),
               "Put that directory in LD_LIBRARY_PATH, and run the doctor again.");
  } else if (!mpi.libfabric.empty()) {
    report.add(Severity::ok, "mpi",
               fmt::format("Jobs of {} use {}, and so do these checks.", mpi.launcher, mpi.libfabric));
  }
  if (!mpi.started_us) return;
  const bool open_mpi = !variable("OMPI_COMM_WORLD_RANK").empty();
  const bool told = open_mpi ? variable("OMPI_MCA_pml") == "cm"
                             : variable("MPIR_CVAR_CH4_NETMOD") == "ofi" || !variable("I_MPI_ROOT").empty();
  constexpr const char* cure = "Put `pinion run --` before the launch line.";
  if (!told) {
    report.add(Severity::warning, "mpi",
               "This launch line does not tell the MPI to use libfabric, so it may silently pass Pinion by.",
               cure);
  } else if (open_mpi && variable("LD_PRELOAD").find("libpinion-mrecv.so") == std::string::npos) {
    report.add(Severity::warning, "mpi",
               "With this launch line, Open MPI's MPI_Mrecv loses the data of a type that has gaps.", cure);
  }
}

}  // namespace pinion
