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
// `automatic` relaxes only memory that peers cannot write.
enum class RelaxedOrdering : uint8_t { automatic, always, never };
enum class MrClose : uint8_t { revoke, lazy };
enum class MrKeys : uint8_t { provider, application };
enum class ProgressChoice : uint8_t { automatic, manual, thread };

// FI_PINION_PEER_TIMEOUT=inf. Nine years: it can be multiplied by 16 and added to a clock without overflow.
inline constexpr uint64_t endless_timeout_ns = uint64_t{1} << 58;

struct Settings {
  LinkChoice link = LinkChoice::automatic;
  std::string device;  // as parse_device_list reads it; empty leaves the choice to Pinion
  std::optional<uint8_t> tos;
  std::optional<uint8_t> service_level;
  RelaxedOrdering relaxed_ordering = RelaxedOrdering::automatic;
  MonitorChoice monitor = MonitorChoice::automatic;
  std::optional<size_t> cache_max_bytes;
  std::optional<size_t> cache_max_count;
  MrClose mr_close = MrClose::revoke;
  MrKeys mr_keys = MrKeys::provider;
  size_t unexpected_max_bytes = size_t{64} << 20;
  bool unexpected_strict = false;
  uint64_t peer_timeout_ns = 60'000'000'000;
  std::optional<size_t> rails;  // the most that carry one transfer; empty means those nearest by NUMA
  bool repeat_writes = false;
  ProgressChoice progress = ProgressChoice::automatic;
  bool gpu = true;
  bool gpu_ipc = true;
  bool gpu_direct = true;
  std::optional<size_t> gpu_cache_max_bytes;
  bool stats = false;
  std::string trace_path;  // empty means no trace

  bool operator==(const Settings&) const = default;
};

// Reads the environment as it is now. Throws Error(FI_EINVAL) with the name, the value and the accepted
// forms of each unreadable setting, and warns about a misspelt name.
Settings read_settings();
// The same without the warning. An unreadable setting keeps its default, and adds a sentence to `refusals`.
Settings read_valid_settings(std::vector<std::string>& refusals);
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
