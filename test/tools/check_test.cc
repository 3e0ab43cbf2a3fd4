// `pinion check` on the local link, started by hand and as a launcher would start it.
#include <sys/socket.h>

#include <thread>

#include "api/harness/rank.h"
#include "command.h"
#include "tools/check/sockets.h"
#include "tools/files.h"
#include "unit/base/scratch.h"

namespace pinion::test {
namespace {

class Server {
 public:
  explicit Server(std::vector<std::string> arguments) : command_(with_listen(std::move(arguments))) {
    const auto deadline = Clock::now() + 60s;
    while (!contains(command_.err_so_far(), "--connect") && Clock::now() < deadline)
      std::this_thread::sleep_for(10ms);
    const std::string text = command_.err_so_far();
    key = text.substr(text.find("KEY=") + 4, 32);
    place = text.substr(text.find("127.0.0.1:"));
    place.resize(place.find('\n'));
  }

  [[nodiscard]] Result run_client(const std::string& client_key, Environment settings = {}) const {
    settings["PINION_CHECK_KEY"] = client_key;
    return run_pinion({"check", "--connect", place}, {settings});
  }
  Result wait() { return command_.wait(); }

  std::string key, place;

 private:
  static std::vector<std::string> with_listen(std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), {"check", "--listen", "127.0.0.1"});
    return arguments;
  }

  Command command_;
};

TEST(Check, AdmitsOnlyThoseWithItsKey) {
  const Scratch scratch;
  Server server({"--serve", "2", "--json", "--report", scratch.path("page.html")});
  const FileDescriptor silent = check::connect_to(check::parse_host_and_port(server.place));
  const FileDescriptor confused = check::connect_to(check::parse_host_and_port(server.place));
  ASSERT_TRUE(write_all(confused.get(), "GET / HTTP/1.0\n\n"));
  EXPECT_TRUE(refused(server.run_client(std::string(32, '0')), 3, "the key is not this run's"));
  EXPECT_TRUE(refused(server.run_client(server.key.substr(1)), 3, "the key is not this run's"));
  EXPECT_TRUE(refused(server.run_client(""), 3, "set PINION_CHECK_KEY"));

  const Result client = server.run_client(server.key);
  EXPECT_EQ(client.status, 0) << client.err;
  EXPECT_TRUE(says(client.out, {"Passed"}));
  const Result run = server.wait();
  EXPECT_EQ(run.status, 0);
  EXPECT_TRUE(
      says(run.out, {R"("passed":true)", R"("culprits":[])", R"("path":"local")", R"("bytes":1048576)",
                     "never stale, in 2 processes", "keys were dead, in 2 processes"}));
  const std::string page = contents_of(scratch.path("page.html"));
  EXPECT_TRUE(says(page, {"Passed", "<g class=\"fine\">", "<polyline", "</html>"}));
  for (const char* outside : {"http:", "https:", "<script", "href=", "src="})
    EXPECT_TRUE(omits(page, outside));
}

TEST(Check, NamesTheNodeWithABadSetting) {
  Server server({"--serve", "2"});
  EXPECT_EQ(server.run_client(server.key, {{"FI_PINION_MONITOR", "blind"}}).status, 1);
  const Result run = server.wait();
  EXPECT_EQ(run.status, 1);
  EXPECT_TRUE(says(run.out, {"FI_PINION_MONITOR", "Rank 1 on ", "Failed, with"}));
  EXPECT_TRUE(omits(run.out, "intact in"));
}

TEST(Check, TheRanksOfAJobMeetInADirectory) {
  const Scratch scratch;
  const auto rank = [&](const char* number) {
    return Command({"check", "--listen", "127.0.0.1", "--directory", scratch.path("")},
                   {{{"SLURM_PROCID", number},
                     {"SLURM_STEP_NUM_TASKS", "2"},
                     {"SLURM_JOB_ID", "../7"},
                     {"SLURM_STEP_ID", "0"}}});
  };
  Command second = rank("1");
  EXPECT_TRUE(says(rank("0").wait().out, {"2 processes on 1 node", "Passed"}));
  EXPECT_EQ(second.wait().out, "");
  EXPECT_TRUE(list_directory(scratch.path("")).empty());
}

TEST(Check, EndsAtItsDeadlineWithoutThoseThatNeverCame) {
  const Result run = run_pinion({"check", "--listen", "127.0.0.1", "--serve", "3", "--deadline", "1s"});
  EXPECT_EQ(run.status, 1);
  EXPECT_TRUE(says(run.out, {"2 of 3 processes never joined: rank 1, 2."}));
}

TEST(Check, RefusesWrongOptionsBeforeItStarts) {
  EXPECT_TRUE(refused(run_pinion({"check", "--serve", "1"}), 2, "--serve"));
  EXPECT_TRUE(refused(run_pinion({"check", "--deadline", "5min"}), 2, "--deadline"));
  EXPECT_TRUE(refused(run_pinion({"check", "--connect", "127.0.0.1:1", "--json"}), 2, "--json"));
  EXPECT_TRUE(refused(run_pinion({"check", "--connect", "127.0.0.1:70000"}), 3, "not a port number"));
  EXPECT_TRUE(refused(run_pinion({"check", "--report", "/no/such/page"}), 3, "cannot write /no/such/page"));
}

}  // namespace
}  // namespace pinion::test
