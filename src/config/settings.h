// Every setting, read from the environment in one place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace pinion {

enum class LinkChoice : uint8_t { automatic, verbs, local };
// Stored in PinStats::monitor, and named there by monitor_name().
enum class MonitorChoice : uint8_t { automatic, userfaultfd, memhooks, external, none };
enum class MrClose : uint8_t { revoke, lazy };
enum class MrKeys : uint8_t { provider, application };
enum class ProgressChoice : uint8_t { manual, thread };

struct Settings {
  LinkChoice link = LinkChoice::automatic;
  std::string device;  // "mlx5_0" or "mlx5_0:1"; empty means the nearest active port
  std::optional<uint8_t> tos;
  MonitorChoice monitor = MonitorChoice::automatic;
  std::optional<size_t> cache_max_bytes;
  std::optional<size_t> cache_max_count;
  MrClose mr_close = MrClose::revoke;
  MrKeys mr_keys = MrKeys::provider;
  size_t unexpected_max_bytes = size_t{64} << 20;
  bool unexpected_strict = false;
  uint64_t peer_timeout_ns = 5'000'000'000;
  ProgressChoice progress = ProgressChoice::manual;
  bool stats = false;
  std::string trace_path;
};

// Reads the environment as it is now. Throws Error(FI_EINVAL) with the name, the value and the accepted
// forms of an unreadable setting, and warns about a misspelt name.
Settings read_settings();
// One sentence, with a suggestion, for each variable that looks like a setting and is none.
std::vector<std::string> misspelt_settings();

const char* name_of(MonitorChoice choice) noexcept;

struct SettingDescription {
  const char* name;  // without FI_PINION_, in lower case, as fi_param_define wants it
  const char* accepted;
  const char* preset;
  const char* help;
};

std::span<const SettingDescription> setting_descriptions() noexcept;

}  // namespace pinion
