#include "config/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/os/system.h"
#include "config/settings_text.h"
#include "observe/log.h"

namespace pinion {
namespace {

constexpr std::string_view own_prefix = "FI_PINION_";

template <class T>
using Word = std::pair<std::string_view, T>;

constexpr Word<LinkChoice> link_words[] = {{"auto", LinkChoice::automatic},
                                           {"verbs", LinkChoice::verbs},
                                           {"local", LinkChoice::local},
                                           {"shm", LinkChoice::local}};

// The first word for each choice is its name.
constexpr Word<MonitorChoice> monitor_words[] = {
    {"auto", MonitorChoice::automatic},          {"kdreg2", MonitorChoice::automatic},
    {"userfaultfd", MonitorChoice::userfaultfd}, {"uffd", MonitorChoice::userfaultfd},
    {"memhooks", MonitorChoice::memhooks},       {"external", MonitorChoice::external},
    {"import", MonitorChoice::external},         {"none", MonitorChoice::none},
    {"disabled", MonitorChoice::none},           {"off", MonitorChoice::none}};

constexpr Word<MrClose> mr_close_words[] = {{"revoke", MrClose::revoke}, {"lazy", MrClose::lazy}};

constexpr Word<MrKeys> mr_keys_words[] = {{"provider", MrKeys::provider},
                                          {"application", MrKeys::application}};

constexpr Word<ProgressChoice> progress_words[] = {{"manual", ProgressChoice::manual},
                                                   {"thread", ProgressChoice::thread}};

template <auto Field, const auto& Words>
bool read_word(std::string_view text, Settings& settings) {
  const std::string word = lower_case(text);
  for (const auto& [spelling, choice] : Words) {
    if (spelling != word) continue;
    settings.*Field = choice;
    return true;
  }
  return false;
}

template <auto Field, auto Parse, uint64_t Min = 0, uint64_t Max = UINT64_MAX>
bool read_number(std::string_view text, Settings& settings) {
  const std::optional<uint64_t> value = Parse(text);
  if (!value || std::clamp(*value, Min, Max) != *value) return false;
  settings.*Field = *value;
  return true;
}

template <auto Field, auto Parse>
bool read_cache_limit(std::string_view text, Settings& settings) {
  const std::string word = lower_case(text);
  if (word == "auto") return true;
  if (word != "unlimited") return read_number<Field, Parse>(text, settings);
  settings.*Field = SIZE_MAX;
  return true;
}

template <auto Field>
bool read_switch(std::string_view text, Settings& settings) {
  const std::optional<bool> value = parse_yes_or_no(text);
  settings.*Field = value.value_or(false);
  return value.has_value();
}

bool read_device(std::string_view text, Settings& settings) {
  if (lower_case(text) == "auto") return true;
  const size_t colon = text.find(':');
  const std::string_view name = trimmed(text.substr(0, colon));
  if (name.empty() || name.size() > 63 || name.find_first_of(" ,/") != std::string_view::npos) return false;
  settings.device = name;
  if (colon == std::string_view::npos) return true;
  const uint64_t port = parse_count(trimmed(text.substr(colon + 1))).value_or(0);
  settings.device += ":" + std::to_string(port);
  return port >= 1 && port <= UINT8_MAX;
}

bool read_trace_path(std::string_view text, Settings& settings) {
  settings.trace_path = text;
  return text.size() < PATH_MAX;
}

struct Knob {
  SettingDescription description;
  bool (*read)(std::string_view text, Settings& settings);
  const char* fallback = nullptr;  // libfabric's name for it, read when ours is not set
};

constexpr std::array knobs{
    Knob{{"link", "auto, verbs or local", "auto",
          "The link that carries traffic. auto takes shared memory for peers on this node and verbs for the "
          "rest"},
         read_word<&Settings::link, link_words>},
    Knob{{"device", "auto, or a device with an optional port, such as mlx5_0 or mlx5_0:1", "auto",
          "The RDMA port to use. auto takes the active port nearest by NUMA"},
         read_device},
    Knob{{"tos", "a number from 0 to 255", "the system's", "The RoCE traffic class"},
         read_number<&Settings::tos, parse_count, 0, UINT8_MAX>},
    Knob{{"monitor", "auto, userfaultfd, memhooks, external or none", "auto",
          "How the registration cache learns that memory was unmapped; none turns caching off. Overrides "
          "FI_MR_CACHE_MONITOR"},
         read_word<&Settings::monitor, monitor_words>,
         "FI_MR_CACHE_MONITOR"},
    Knob{{"cache_max_size", "auto, unlimited, or a size such as 65536, 64K, 64MiB or 1.5G", "auto",
          "The most bytes that a process pins for transfers. auto derives it from the memlock limit and the "
          "process's share of RAM. Overrides FI_MR_CACHE_MAX_SIZE"},
         read_cache_limit<&Settings::cache_max_bytes, parse_bytes>,
         "FI_MR_CACHE_MAX_SIZE"},
    Knob{{"cache_max_count", "auto, unlimited, or a whole number such as 1024", "auto",
          "The most registrations that a domain caches; 0 turns caching off. auto derives it from the "
          "device's limit. Overrides FI_MR_CACHE_MAX_COUNT"},
         read_cache_limit<&Settings::cache_max_count, parse_count>,
         "FI_MR_CACHE_MAX_COUNT"},
    Knob{{"mr_close", "revoke or lazy", "revoke",
          "Whether closing a region with remote rights kills its key at once, or leaves it in the cache"},
         read_word<&Settings::mr_close, mr_close_words>},
    Knob{{"mr_keys", "provider or application", "provider",
          "Who chooses the keys of regions. With application, addresses are offsets and all RMA goes as "
          "packets; every process of a job must agree"},
         read_word<&Settings::mr_keys, mr_keys_words>},
    Knob{{"unexpected_max", "a size up to 1T, such as 65536, 64K, 64MiB or 1.5G", "64M",
          "Each endpoint's budget for messages that arrive before their receives, of which 32G at most is "
          "used"},
         read_number<&Settings::unexpected_max_bytes, parse_bytes, 0, uint64_t{1} << 40>},
    Knob{{"unexpected_strict", "yes or no", "no",
          "Never exceed the budget for unexpected messages, even to end a deadlock"},
         read_switch<&Settings::unexpected_strict>},
    Knob{{"peer_timeout", "a time from 1ms to 1000h, such as 500ms, 5s or 2min", "5s",
          "How long a peer's node may be unreachable before operations that name the peer fail"},
         read_number<&Settings::peer_timeout_ns, parse_duration_ns, millisecond_ns, 3'600'000 * second_ns>},
    Knob{{"progress", "manual or thread", "manual",
          "Whether a background thread makes progress while the application does not call libfabric"},
         read_word<&Settings::progress, progress_words>},
    Knob{{"stats", "yes or no", "no", "Print a summary of the counters at close"},
         read_switch<&Settings::stats>},
    Knob{{"trace", "a file's path, in which %h stands for the host and %p for the process id", "off",
          "Record cache and request events in this file, for pinion trace"},
         read_trace_path},
};

constexpr auto descriptions = [] {
  std::array<SettingDescription, knobs.size()> all{};
  std::ranges::transform(knobs, all.begin(), &Knob::description);
  return all;
}();

std::string variable_of(const Knob& knob) {
  std::string name(own_prefix);
  for (const char c : std::string_view(knob.description.name))
    name += c == '_' ? c : static_cast<char>(c - 'a' + 'A');
  return name;
}

// False if the variable is unset or blank.
bool read_variable(const std::string& name, const Knob& knob, Settings& settings) {
  const char* value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe): there is no other way
  const std::string_view text = trimmed(value != nullptr ? value : "");
  if (text.empty()) return false;
  if (knob.read(text, settings)) return true;
  const std::string shown = text.size() > 80 ? std::string(text.substr(0, 77)) + "..." : std::string(text);
  throw Error(FI_EINVAL, name + "=" + shown + " is not valid: use " + knob.description.accepted);
}

// Empty if `name` is a setting, or is nothing like one.
std::string complaint_about(std::string_view name) {
  const std::string lower = lower_case(name.substr(0, 64));
  const bool ours = lower.starts_with("fi_pinion_");
  if (!ours && !lower.starts_with("fi_p")) return {};
  std::string nearest;
  size_t least = SIZE_MAX;
  for (const Knob& knob : knobs) {
    const std::string variable = variable_of(knob);
    if (variable == name) return {};
    size_t distance = edit_distance(lower, lower_case(variable));
    // Shortened or lengthened, as in FI_PINION_TIMEOUT and FI_PINION_TRACE_FILE.
    const std::string_view stem = ours ? std::string_view(lower).substr(own_prefix.size()) : "";
    const std::string_view known = knob.description.name;
    if (stem.size() >= 4 &&
        (known.find(stem) != std::string_view::npos || stem.find(known) != std::string_view::npos))
      distance = std::min<size_t>(distance, 3);
    if (distance < least) {
      least = distance;
      nearest = variable;
    }
  }
  if (!ours && least > 2) return {};
  const std::string start = std::string(name.substr(0, 64)) + " is not a setting and is ignored: ";
  return start + (least <= 4 ? "did you mean " + nearest + "?" : "fi_info -g pinion lists the settings");
}

// Settings are read at each fi_getinfo, so the same complaint is made only once.
void warn_about_misspellings() {
  static std::atomic<size_t> last_hash{0};
  std::string all;
  for (const std::string& complaint : misspelt_settings()) all += (all.empty() ? "" : " Also, ") + complaint;
  const size_t hash = std::hash<std::string>{}(all);
  if (last_hash.exchange(hash) != hash && !all.empty()) PINION_WARN("{}", all);
}

}  // namespace

Settings read_settings() {
  warn_about_misspellings();
  Settings settings;
  for (const Knob& knob : knobs)
    if (!read_variable(variable_of(knob), knob, settings) && knob.fallback != nullptr)
      read_variable(knob.fallback, knob, settings);
  return settings;
}

std::vector<std::string> misspelt_settings() {
  std::vector<std::string> complaints;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    std::string complaint = complaint_about(text.substr(0, text.find('=')));
    if (!complaint.empty()) complaints.push_back(std::move(complaint));
  }
  return complaints;
}

std::span<const SettingDescription> setting_descriptions() noexcept { return descriptions; }

const char* name_of(MonitorChoice choice) noexcept {
  const auto* word = std::ranges::find(monitor_words, choice, &Word<MonitorChoice>::second);
  return word != std::end(monitor_words) ? word->first.data() : "unknown";
}

}  // namespace pinion
