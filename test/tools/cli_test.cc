// The command line, and the forms that numbers and names take.
#include <fcntl.h>
#include <pty.h>

#include "command.h"
#include "tools/files.h"
#include "tools/text.h"
#include "unit/base/scratch.h"

namespace pinion::test {
namespace {

std::string on_a_terminal(const Environment& settings) {
  int master = -1;
  int slave = -1;
  winsize window{.ws_row = 24, .ws_col = 60};
  EXPECT_EQ(openpty(&master, &slave, nullptr, nullptr, &window), 0);
  const FileDescriptor screen(master);
  FileDescriptor terminal(slave);
  Command command({"trace", PINION_SOURCE_DIR "/test/tools/version-1.trace"},
                  {settings, [slave] { dup2(slave, STDOUT_FILENO); }});
  terminal.reset();
  std::string text;
  for (char c = 0; read(master, &c, 1) == 1;) text += c;
  EXPECT_EQ(command.wait().status, 0);
  return text;
}

TEST(CommandLine, GivesHelpAndVersion) {
  EXPECT_EQ(run_pinion({"--version"}).out, "pinion " PACKAGE_VERSION "\n");
  const Result help = run_pinion({"--help"});
  EXPECT_EQ(help.status, 0);
  EXPECT_TRUE(says(help.out, {"doctor", "stat", "trace", "Exit status"}));
}

TEST(CommandLine, TheManualPageHasEveryOption) {
  std::string page = contents_of(PINION_SOURCE_DIR "/man/pinion.1");
  std::erase(page, '\\');
  size_t options = 0;
  for (const char* command : {"run", "env", "check", "doctor", "stat", "trace"}) {
    const std::string help = run_pinion({command, "--help"}).out;
    for (size_t at = help.find("--"); at != std::string::npos; at = help.find("--", at + 2), ++options) {
      EXPECT_TRUE(says(page, {help.substr(at, help.find_first_of(" \n", at) - at)}));
    }
  }
  EXPECT_GE(options, 12);
}

TEST(CommandLine, WrongUsageIsOneLine) {
  EXPECT_TRUE(refused(run_pinion({}), 2, "doctor, stat or trace"));
  EXPECT_TRUE(refused(run_pinion({"status"}), 2, "status"));
  EXPECT_TRUE(refused(run_pinion({"trace"}), 2, "FILE"));
  EXPECT_TRUE(refused(run_pinion({"stat", "--json", "--prometheus"}), 2, "--json"));
  EXPECT_TRUE(refused(run_pinion({"stat", "--watch", "--interval", "0"}), 2, "--interval"));
  EXPECT_TRUE(refused(run_pinion({"stat", "--watch", "--interval", "nan"}), 2, "--interval"));
  for (const char* pid : {"abc", "12x", "0", "99999999999", "1\n2"}) {
    EXPECT_TRUE(refused(run_pinion({"stat", pid}), 2, "is not a process id"));
  }
}

TEST(CommandLine, AReportThatCannotBeWrittenIsAnError) {
  const Launch full_disk{.prepare = [] { dup2(open("/dev/full", O_WRONLY), STDOUT_FILENO); }};
  EXPECT_TRUE(refused(run_pinion({"stat"}, full_disk), 3, "No space left"));
}

TEST(CommandLine, ColourAndWrappingAreForTerminals) {
  EXPECT_TRUE(says(on_a_terminal({{"TERM", "xterm"}, {"NO_COLOR", ""}}), {"\033[1m"}));
  const std::string plain = on_a_terminal({{"NO_COLOR", "1"}});
  EXPECT_TRUE(omits(plain, "\033"));
  for (const std::string& line : split(plain.substr(plain.find("Findings")), '\n'))
    EXPECT_LE(line.size(), 61) << line;
  EXPECT_TRUE(omits(run_pinion({"trace", PINION_SOURCE_DIR "/test/tools/version-1.trace"}).out, "\033"));
}

TEST(Text, NumbersReadWell) {
  EXPECT_EQ(count_text(999), "999");
  EXPECT_EQ(count_text(1'234'567), "1,234,567");
  EXPECT_EQ(counted(1, "miss"), "1 miss");
  EXPECT_EQ(counted(4000, "miss"), "4,000 misses");
  EXPECT_EQ(bytes_text(0), "0 B");
  EXPECT_EQ(bytes_text(1536), "1.5 KiB");
  EXPECT_EQ(bytes_text((1 << 20) - 1), "1 MiB");
  EXPECT_EQ(bytes_text(2'150'135'809), "2 GiB");
  EXPECT_EQ(bytes_text(UINT64_MAX - 1), "16 EiB");
  EXPECT_EQ(bytes_text(UINT64_MAX), "unlimited");
  EXPECT_EQ(duration_text(2'500'000'000), "2.5 s");
}

TEST(Text, NamesStayText) {
  EXPECT_EQ(printable("a\nb\033[2J\xc2\x9b \xc3\x9f"), "a?b?[2J? \xc3\x9f");
  EXPECT_EQ(shell_word("/opt/lib"), "/opt/lib");
  EXPECT_EQ(shell_word("/it's $(here)"), R"x('/it'\''s $(here)')x");
}

}  // namespace
}  // namespace pinion::test
