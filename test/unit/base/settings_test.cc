// Settings as people type them.
#include "config/settings.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <utility>

#include "base/error.h"
#include "in_child.h"
#include "observe/log.h"

namespace pinion::test {
namespace {

using Environment = std::map<std::string, std::string>;

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Sets variables for the length of one call.
template <class Call>
auto under(const Environment& variables, Call call) {
  struct Restore {
    char** before = std::exchange(environ, nullptr);
    ~Restore() { environ = before; }
  } restore;
  std::vector<std::string> texts;
  for (const auto& [name, value] : variables) texts.push_back(name + "=" + value);
  std::vector<char*> entries;
  for (std::string& text : texts) entries.push_back(text.data());
  entries.push_back(nullptr);
  environ = entries.data();
  return call();
}

Settings read(const std::string& name, const std::string& value) {
  return under({{"FI_PINION_" + name, value}}, read_settings);
}

TEST(Settings, SizesAreReadAsPeopleTypeThem) {
  for (const char* text : {"64M", "64MiB", "64 mb", "64m", " 64M ", "\"64M\"", "' 64 Mi'", "67108864",
                           "65536k", "0x4000000", "0.0625G", ".0625 GB", "67108864 bytes", "64M\r"})
    EXPECT_EQ(read("CACHE_MAX_SIZE", text).cache_max_bytes, size_t{64} << 20) << text;
  EXPECT_EQ(read("CACHE_MAX_SIZE", "Unlimited").cache_max_bytes, SIZE_MAX);
  for (const char* text : {"auto", "", "  ", "''"})
    EXPECT_FALSE(read("CACHE_MAX_SIZE", text).cache_max_bytes);
}

TEST(Settings, WordsTimesAndDevicesAreToo) {
  EXPECT_EQ(read("MONITOR", "UFFD").monitor, MonitorChoice::userfaultfd);
  EXPECT_EQ(read("LINK", " Verbs").link, LinkChoice::verbs);
  EXPECT_EQ(read("MR_CLOSE", "LAZY").mr_close, MrClose::lazy);
  EXPECT_EQ(read("PROGRESS", "thread").progress, ProgressChoice::thread);
  for (const char* text : {"Yes", "1", "TRUE", "on"}) EXPECT_TRUE(read("STATS", text).stats) << text;
  EXPECT_FALSE(read("UNEXPECTED_STRICT", "No").unexpected_strict);
  for (const char* text : {"90", "90s", "1.5 min", "90000MS"})
    EXPECT_EQ(read("PEER_TIMEOUT", text).peer_timeout_ns, 90'000'000'000U) << text;
  EXPECT_EQ(read("DEVICE", "'mlx5_0 : 2'").device, "mlx5_0:2");
  for (const char* text : {"1", "off"}) EXPECT_EQ(read("RAILS", text).rails, 1U) << text;
  EXPECT_EQ(read("RAILS", " 2 ").rails, 2U);
  EXPECT_EQ(read("RAILS", "All").rails, SIZE_MAX);
  EXPECT_FALSE(read("RAILS", "auto").rails);
  EXPECT_TRUE(read("REPEAT_WRITES", "on").repeat_writes);
  EXPECT_EQ(read("TOS", "0x6a").tos, 106);
  EXPECT_EQ(read("DEVICE", "all").device, "");
  EXPECT_EQ(read("SERVICE_LEVEL", "15").service_level, 15);
  EXPECT_EQ(read("RELAXED_ORDERING", "On").relaxed_ordering, RelaxedOrdering::always);
  EXPECT_EQ(read("TRACE", "/tmp/My Trace.%p").trace_path, "/tmp/My Trace.%p");
}

TEST(Settings, OffMeansOff) {
  for (const char* text : {"off", "No", "false", "none", "disabled"}) {
    SCOPED_TRACE(text);
    EXPECT_EQ(read("TRACE", text).trace_path, "");
    EXPECT_EQ(read("CACHE_MAX_SIZE", text).cache_max_bytes, 0U);
    EXPECT_EQ(read("CACHE_MAX_COUNT", text).cache_max_count, 0U);
    EXPECT_EQ(read("MONITOR", text).monitor, MonitorChoice::none);
    EXPECT_EQ(read("PEER_TIMEOUT", text).peer_timeout_ns, endless_timeout_ns);
    EXPECT_EQ(read("PROGRESS", text).progress, ProgressChoice::manual);
    EXPECT_EQ(read("DEVICE", text).link, LinkChoice::local);
    EXPECT_FALSE(read("TOS", text).tos);
  }
  EXPECT_EQ(read("TRACE", "0").trace_path, "");
  EXPECT_EQ(read("TOS", "0").tos, 0);
  EXPECT_THROW(under({{"FI_PINION_DEVICE", "none"}, {"FI_PINION_LINK", "verbs"}}, read_settings), Error);
}

TEST(Settings, OnMeansOn) {
  for (const char* text : {"yes", "ON", "true"}) {
    SCOPED_TRACE(text);
    EXPECT_EQ(read("TRACE", text).trace_path, "pinion.%h.%p.trace");
    EXPECT_FALSE(read("CACHE_MAX_SIZE", text).cache_max_bytes);
    EXPECT_EQ(read("MONITOR", text).monitor, MonitorChoice::automatic);
    EXPECT_EQ(read("PROGRESS", text).progress, ProgressChoice::thread);
  }
  EXPECT_EQ(read("TRACE", "1").trace_path, "pinion.%h.%p.trace");
  EXPECT_EQ(read("TRACE", "./yes").trace_path, "./yes");
  EXPECT_EQ(read("CACHE_MAX_COUNT", "1").cache_max_count, 1U);
  EXPECT_EQ(read("PROGRESS", "auto").progress, ProgressChoice::automatic);
}

TEST(Settings, EveryLimitCanBeLifted) {
  for (const char* text : {"unlimited", "inf", "Infinity", "max"}) {
    SCOPED_TRACE(text);
    EXPECT_EQ(read("CACHE_MAX_SIZE", text).cache_max_bytes, SIZE_MAX);
    EXPECT_EQ(read("CACHE_MAX_COUNT", text).cache_max_count, SIZE_MAX);
    EXPECT_EQ(read("UNEXPECTED_MAX", text).unexpected_max_bytes, SIZE_MAX);
    EXPECT_EQ(read("PEER_TIMEOUT", text).peer_timeout_ns, endless_timeout_ns);
  }
  EXPECT_EQ(read("UNEXPECTED_MAX", "2T").unexpected_max_bytes, size_t{2} << 40);
  EXPECT_EQ(read("PEER_TIMEOUT", "100000 days").peer_timeout_ns, endless_timeout_ns);
}

TEST(Settings, EachTakesTheWordDefault) {
  for (const SettingDescription& setting : setting_descriptions()) {
    std::string name = setting.name;
    std::ranges::transform(name, name.begin(), toupper);
    EXPECT_EQ(read(name, "Default"), Settings{}) << name;
  }
}

TEST(Settings, OneRefusalNamesEveryUnreadableValue) {
  EXPECT_THAT(
      [] {
        under({{"FI_PINION_TOS", "high"}, {"FI_PINION_STATS", "maybe"}}, read_settings);
      },
      testing::ThrowsMessage<Error>(testing::ContainsRegex("TOS=high.*STATS=maybe")));
}

TEST(Settings, AnUnreadableValueIsRefusedWithNameValueAndForms) {
  const std::vector<std::array<std::string, 3>> cases{{"FI_PINION_CACHE_MAX_SIZE", "lots", "64MiB"},
                                                      {"FI_PINION_CACHE_MAX_SIZE", "-1", "64MiB"},
                                                      {"FI_PINION_CACHE_MAX_SIZE", "1.2.3M", "64MiB"},
                                                      {"FI_PINION_CACHE_MAX_SIZE", "99999999999T", "64MiB"},
                                                      {"FI_PINION_CACHE_MAX_SIZE", "M", "64MiB"},
                                                      {"FI_MR_CACHE_MAX_COUNT", "1.5", "whole number"},
                                                      {"FI_PINION_TOS", "256", "0 to 255"},
                                                      {"FI_PINION_PEER_TIMEOUT", "0", "500ms"},
                                                      {"FI_PINION_RAILS", "0", "from 1 up"},
                                                      {"FI_PINION_UNEXPECTED_MAX", "off", "unlimited"},
                                                      {"FI_PINION_DEVICE", "0", "mlx5_0"},
                                                      {"FI_PINION_SERVICE_LEVEL", "16", "0 to 15"},
                                                      {"FI_PINION_MONITOR", "magic", "userfaultfd"},
                                                      {"FI_PINION_STATS", "yes|y", "yes or no"},
                                                      {"FI_PINION_DEVICE", "mlx5_0:one", "mlx5_0:1"}};
  for (const auto& [name, value, form] : cases) {
    try {
      under({{name, value}}, read_settings);
      ADD_FAILURE() << name << "=" << value << " was accepted";
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), FI_EINVAL);
      EXPECT_TRUE(contains(error.what(), name + "=" + value) && contains(error.what(), form)) << error.what();
    }
  }
}

TEST(Settings, LibfabricsCacheSettingsApplyUnlessOursAreSet) {
  Environment variables{
      {"FI_MR_CACHE_MONITOR", "disabled"}, {"FI_MR_CACHE_MAX_SIZE", "4096"}, {"FI_MR_CACHE_MAX_COUNT", "7"}};
  const Settings theirs = under(variables, read_settings);
  EXPECT_EQ(theirs.monitor, MonitorChoice::none);
  EXPECT_EQ(theirs.cache_max_bytes, 4096U);
  EXPECT_EQ(theirs.cache_max_count, 7U);
  variables["FI_PINION_MONITOR"] = "memhooks";
  variables["FI_PINION_CACHE_MAX_SIZE"] = "auto";
  const Settings ours = under(variables, read_settings);
  EXPECT_EQ(ours.monitor, MonitorChoice::memhooks);
  EXPECT_FALSE(ours.cache_max_bytes);
  EXPECT_EQ(under({{"FI_MR_CACHE_MONITOR", "kdreg2"}}, read_settings).monitor, MonitorChoice::automatic);
}

TEST(Settings, AMisspeltNameGetsASuggestion) {
  const Environment advice{{"FI_PINION_MONITER", "FI_PINION_MONITOR?"},
                           {"FI_PINION_CACHE_SIZE", "FI_PINION_CACHE_MAX_SIZE?"},
                           {"FI_PINION_TIMEOUT", "FI_PINION_PEER_TIMEOUT?"},
                           {"FI_PINOIN_LINK", "FI_PINION_LINK?"},
                           {"fi_pinion_link", "FI_PINION_LINK?"},
                           {"FI_PINION_SOMETHING_ELSE", "fi_info"}};
  for (const auto& [name, suggestion] : advice) {
    const std::vector<std::string> complaints = under({{name, "1"}}, misspelt_settings);
    ASSERT_EQ(complaints.size(), 1U) << name;
    EXPECT_TRUE(contains(complaints[0], name) && contains(complaints[0], suggestion)) << complaints[0];
  }
  EXPECT_TRUE(
      under({{"FI_PROVIDER", "pinion"}, {"FI_PSM2_LINK", "1"}, {"FI_PINION_LINK", "auto"}}, misspelt_settings)
          .empty());
}

TEST(Settings, AMisspeltNameIsWarnedAboutOnce) {
  in_child([] {
    const uint64_t before = warning_count();
    testing::internal::CaptureStderr();
    for (int i = 0; i < 1000; ++i) read("LNIK", "verbs");
    EXPECT_TRUE(contains(testing::internal::GetCapturedStderr(), "FI_PINION_LINK?"));
    EXPECT_EQ(warning_count(), before + 1);
  });
}

}  // namespace
}  // namespace pinion::test
