// `pinion run` and `pinion env` with plain commands. test/mpi/commands tries them with real launchers.
#include <csignal>
#include <filesystem>

#include "command.h"
#include "unit/base/scratch.h"

namespace pinion::test {
namespace {

Result run_script(const std::string& script, const Environment& settings = {}) {
  return run_pinion({"run", "--", "sh", "-c", script}, {settings});
}

TEST(Run, PassesOnArgumentsAndTheExitStatus) {
  EXPECT_EQ(run_pinion({"run", "printf", "[%s]", "--help", "", "a b", "--", "[1,2]"}).out,
            "[--help][][a b][--][[1,2]]");
  EXPECT_EQ(run_script("exit 42").status, 42);
  EXPECT_EQ(run_script("kill -KILL $$").status, 128 + SIGKILL);
  EXPECT_TRUE(refused(run_pinion({"run", "--", "/no/such/mpirun"}), 127, "cannot run /no/such/mpirun"));
  EXPECT_TRUE(refused(run_pinion({"run", "--"}), 2, "give a launch line"));
  EXPECT_TRUE(refused(run_pinion({"run", "--mpi", "lam", "true"}), 2, "openmpi"));
}

TEST(Run, PassesOnSignals) {
  for (const std::string name : {"TERM", "USR1", "HUP"}) {
    const Result run =
        run_script("trap 'exit 7' " + name + "; kill -" + name + " $PPID; while :; do sleep 0.01; done");
    EXPECT_EQ(run.status, 7) << name;
  }
}

TEST(Run, ReplacesTheChoiceOfTransportAndKeepsTheRest) {
  const Result run =
      run_script("echo $FI_PROVIDER $OMPI_MCA_pml $MPIR_CVAR_NOLOCAL $LD_PRELOAD $OMPI_MCA_mca_base_env_list",
                 {{"FI_PROVIDER", "tcp"},
                  {"OMPI_MCA_pml", "ucx"},
                  {"MPIR_CVAR_NOLOCAL", "0"},
                  {"LD_PRELOAD", "libm.so.6"},
                  {"ASAN_OPTIONS", "verify_asan_link_order=0"},
                  {"OMPI_MCA_mca_base_env_list", "MINE"},
                  {"FI_PINION_TOS", "4"}});
  EXPECT_TRUE(says(run.out, {"pinion cm 0 libm.so.6:/", "/libpinion-mrecv.so MINE;", "FI_PINION_TOS"}));
  EXPECT_TRUE(says(run_pinion({"run", "echo", "-x", "LD_PRELOAD=mine.so"}).out, {"mine.so:/", "mrecv.so"}));
  EXPECT_TRUE(omits(run_pinion({"run", "--mpi", "none", "env"}).out, "mrecv"));
}

TEST(Run, HasWritesRepeatedForMpiAndNotForOpenShmem) {
  const Scratch scratch;
  std::filesystem::create_symlink("/usr/bin/env", scratch.path("oshrun"));
  EXPECT_TRUE(says(run_pinion({"run", "env"}).out, {"FI_PINION_REPEAT_WRITES=yes"}));
  const std::string shmem = run_pinion({"run", scratch.path("oshrun")}).out;
  EXPECT_TRUE(says(shmem, {"FI_PROVIDER=pinion"}));
  EXPECT_TRUE(omits(shmem, "REPEAT_WRITES"));
}

TEST(Run, SaysWhyPinionWasNotUsed) {
  EXPECT_TRUE(says(run_script("true").err, {"no rank on ", "used Pinion", "No rank was seen here"}));
  EXPECT_TRUE(
      says(run_pinion({"run", "env", "FI_PROVIDER=tcp", "true"}).err, {"`FI_PROVIDER=tcp` overrides"}));
  EXPECT_EQ(run_script(PINION_BUILD_DIR "/pinion doctor").err, "");
}

TEST(Run, SaysWhenPinionWasOnlyListed) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "fi_info cannot load a sanitized plugin";
#endif
  EXPECT_TRUE(says(run_script("fi_info -p pinion").err, {"no endpoint was opened"}));
}

TEST(Env, GivesAShellWhatRunSets) {
  const std::string show = "env | grep -E '^(FI_|OMPI_|MPIR_|I_MPI_|LD_PRELOAD|ASAN)' | grep -v _list | sort";
  const Environment settings{{"ASAN_OPTIONS", "log_path=\"it's $(here)\""}};
  const std::string evaluate = "eval \"$(" PINION_BUILD_DIR "/pinion env)\"; ";
  const Result twice =
      run_pinion({"run", "--mpi", "none", "sh", "-c", evaluate + evaluate + show}, {settings});
  EXPECT_TRUE(says(twice.out, {"OMPI_MCA_mtl=ofi", "it's $(here)"}));
  EXPECT_EQ(twice.out, run_script(show, settings).out);
}

TEST(Env, WritesModuleFiles) {
  const Launch launch{{{"FI_PINION_TOS", "4"}}};
  const std::string tcl = run_pinion({"env", "--format", "tcl"}, launch).out;
  EXPECT_TRUE(
      says(tcl, {"#%Module\n", "setenv FI_PROVIDER \"pinion\"\n", "append-path -d \":\" LD_PRELOAD \"/"}));
  EXPECT_TRUE(omits(tcl, "FI_PINION_TOS"));
  const std::string lua = run_pinion({"env", "--format", "Lua", "--mpi", "mpich"}).out;
  EXPECT_TRUE(says(lua, {"setenv(\"MPIR_CVAR_CH4_NETMOD\", \"ofi\")\n"}));
  EXPECT_TRUE(omits(lua, "LD_PRELOAD"));
  EXPECT_TRUE(says(run_pinion({"env", "--format", "csh"}).out, {"setenv FI_PROVIDER pinion;\n"}));
}

}  // namespace
}  // namespace pinion::test
