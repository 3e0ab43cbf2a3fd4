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
#include "config/alias.h"
#include "config/device_list.h"
#include "config/settings_text.h"
#include "observe/log.h"

namespace pinion {
namespace {

constexpr std::string_view own_prefix = "FI_PINION_";

template <class T>
using Word = std::pair<std::string_view, T>;

// "yes" and "no" stand for all of their spellings. The first word for each monitor is its name.
constexpr Word<LinkChoice> link_words[] = {{"verbs", LinkChoice::verbs},
                                           {"rdma", LinkChoice::verbs},
                                           {"local", LinkChoice::local},
                                           {"shm", LinkChoice::local}};

constexpr Word<MonitorChoice> monitor_words[] = {
    {"auto", MonitorChoice::automatic},    {"yes", MonitorChoice::automatic},
    {"kdreg2", MonitorChoice::automatic},  {"userfaultfd", MonitorChoice::userfaultfd},
    {"uffd", MonitorChoice::userfaultfd},  {"memhooks", MonitorChoice::memhooks},
    {"external", MonitorChoice::external}, {"import", MonitorChoice::external},
    {"none", MonitorChoice::none},         {"no", MonitorChoice::none}};

constexpr Word<MrClose> mr_close_words[] = {{"revoke", MrClose::revoke}, {"lazy", MrClose::lazy}};

constexpr Word<MrKeys> mr_keys_words[] = {{"provider", MrKeys::provider},
                                          {"application", MrKeys::application}};

// libfabric calls progress without the application's help FI_PROGRESS_AUTO.
constexpr Word<ProgressChoice> progress_words[] = {
    {"manual", ProgressChoice::manual},  {"no", ProgressChoice::manual},
    {"thread", ProgressChoice::thread},  {"yes", ProgressChoice::thread},
    {"auto", ProgressChoice::automatic}, {"automatic", ProgressChoice::automatic}};

constexpr Word<RelaxedOrdering> relaxed_words[] = {{"yes", RelaxedOrdering::always},
                                                   {"always", RelaxedOrdering::always},
                                                   {"no", RelaxedOrdering::never},
                                                   {"never", RelaxedOrdering::never}};

constexpr Word<bool> switch_words[] = {{"yes", true}, {"no", false}};
constexpr Word<bool> opposite_switch_words[] = {{"yes", false}, {"no", true}};

// Each reader returns whether it could read `text`, and changes nothing if not.
template <auto Field, const auto& Words>
bool read_word(std::string_view text, Settings& settings) {
  for (const auto& [spelling, choice] : Words) {
    if (spelling != lower_case(text) && spelling != usual_word(text)) continue;
    settings.*Field = choice;
    return true;
  }
  return false;
}

template <auto Field, auto Parse>
bool read_limit(std::string_view text, Settings& settings) {
  const std::optional<uint64_t> value = usual_word(text) == "unlimited" ? SIZE_MAX : Parse(text);
  if (value) settings.*Field = *value;
  return value.has_value();
}

// "off" turns the cache off, and "on" leaves the limit to Pinion.
template <auto Field, auto Parse>
bool read_cache_limit(std::string_view text, Settings& settings) {
  const std::string word = usual_word(text);
  return read_limit<Field, Parse>(word == "no" ? "0" : text, settings) || word == "yes";
}

template <auto Field, uint8_t Most>
bool read_class(std::string_view text, Settings& settings) {
  const std::optional<uint64_t> value = parse_count(text);
  if (!value || *value > Most) return usual_word(text) == "no";
  settings.*Field = static_cast<uint8_t>(*value);
  return true;
}

bool read_rails(std::string_view text, Settings& settings) {
  const std::string word = usual_word(text);
  std::optional<uint64_t> count = parse_count(text);
  if (!count && (word == "default" || word == "yes")) return true;
  if (!count && (word == "all" || word == "unlimited")) count = SIZE_MAX;
  if (!count && word == "no") count = 1;
  if (count.value_or(0) != 0) settings.rails = *count;
  return count.value_or(0) != 0;
}

// Some programs take 0 for "at once" and others for "never", so it is refused.
bool read_peer_timeout(std::string_view text, Settings& settings) {
  std::optional<uint64_t> value = parse_duration_ns(text);
  if (!value && (usual_word(text) == "unlimited" || usual_word(text) == "no")) value = endless_timeout_ns;
  if (!value || *value < millisecond_ns) return false;
  settings.peer_timeout_ns = std::min(*value, endless_timeout_ns);
  return true;
}

bool read_device(std::string_view text, Settings& settings) {
  const std::string word = usual_word(text);
  if (word == "default" || word == "any" || word == "all") return true;
  if (word == "yes" || parse_count(text)) return false;
  if (word == "no") {
    if (settings.link == LinkChoice::automatic) settings.link = LinkChoice::local;
    return settings.link == LinkChoice::local;
  }
  const std::optional<DeviceList> list = parse_device_list(text);
  if (list) settings.device = text_of(*list);
  return list.has_value();
}

bool read_trace_path(std::string_view text, Settings& settings) {
  const std::string word = usual_word(text);
  if (text.size() >= PATH_MAX) return false;
  if (word != "no" && word != "default") settings.trace_path = word == "yes" ? "pinion.%h.%p.trace" : text;
  return true;
}

// libfabric takes the other names for those of layered, utility, offload and link providers.
bool is_core_name(const std::string& name) {
  return name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos &&
         !name.starts_with("ofi_") && !name.starts_with("off_") && name != "lnx";
}

bool check_alias(std::string_view text, Settings& /*settings*/) { return is_core_name(lower_case(text)); }

struct Knob {
  SettingDescription description;
  bool (*read)(std::string_view text, Settings& settings);
  const char* fallback = nullptr;  // libfabric's name for it, read when ours is not set
  decltype(read) read_fallback = read;
};

constexpr std::array knobs{
    Knob{{"link", "auto, verbs or local", "auto",
          "The link that carries traffic. auto takes shared memory for peers on this node and verbs for the "
          "rest"},
         read_word<&Settings::link, link_words>},
    Knob{
        {"device",
         "auto, none, or a list of devices, ports, IP interfaces and subnets, such as mlx5_0:1,ib1, in which "
         "^ "
         "excludes those after it",
         "auto",
         "The RDMA ports to use. auto prefers InfiniBand, then the higher rate, then the lowest subnet. none "
         "keeps the job on one node"},
        read_device},
    Knob{{"tos", "a number from 0 to 255", "the system's",
          "The RoCE traffic class, which is four times the DSCP. Overrides the program's tclass"},
         read_class<&Settings::tos, UINT8_MAX>},
    Knob{{"service_level", "a number from 0 to 15", "the subnet manager's", "The InfiniBand service level"},
         read_class<&Settings::service_level, 15>},
    Knob{{"relaxed_ordering", "auto, yes or no", "auto",
          "Whether the adapter may reorder its accesses to memory, which is faster on some processors. auto "
          "allows it except in regions that peers may write"},
         read_word<&Settings::relaxed_ordering, relaxed_words>},
    Knob{{"monitor", "auto, userfaultfd, memhooks, external or none", "auto",
          "How the registration cache learns that memory was unmapped; none turns caching off. Overrides "
          "FI_MR_CACHE_MONITOR"},
         read_word<&Settings::monitor, monitor_words>,
         "FI_MR_CACHE_MONITOR"},
    Knob{{"cache_max_size", "auto, off, unlimited, or a size such as 65536, 64K, 64MiB or 1.5G", "auto",
          "The most bytes that a process pins for transfers; off or 0 turns caching off. auto derives it "
          "from the memlock limit and the process's share of RAM. Overrides FI_MR_CACHE_MAX_SIZE"},
         read_cache_limit<&Settings::cache_max_bytes, parse_bytes>,
         "FI_MR_CACHE_MAX_SIZE"},
    Knob{{"cache_max_count", "auto, off, unlimited, or a whole number such as 1024", "auto",
          "The most registrations that a domain caches; off or 0 turns caching off. auto derives it from the "
          "device's limit. Overrides FI_MR_CACHE_MAX_COUNT"},
         read_cache_limit<&Settings::cache_max_count, parse_count>,
         "FI_MR_CACHE_MAX_COUNT"},
    Knob{{"mr_close", "revoke or lazy", "revoke",
          "Whether closing a region with remote rights kills its key at once, or leaves it in the cache"},
         read_word<&Settings::mr_close, mr_close_words>},
    Knob{{"mr_keys", "provider or application", "provider",
          "With application, fi_getinfo clears FI_MR_PROV_KEY and FI_MR_VIRT_ADDR, for a program that offers "
          "them and then uses keys and offsets of its own"},
         read_word<&Settings::mr_keys, mr_keys_words>},
    Knob{{"unexpected_max", "unlimited, or a size such as 65536, 64K, 64MiB or 1.5G", "64M",
          "Each endpoint's budget for messages that arrive before their receives"},
         read_limit<&Settings::unexpected_max_bytes, parse_bytes>},
    Knob{{"unexpected_strict", "yes or no", "no",
          "Never exceed the budget for unexpected messages, even to end a deadlock"},
         read_word<&Settings::unexpected_strict, switch_words>},
    Knob{{"peer_timeout", "inf, or a time of 1ms or more, such as 500ms, 5s or 2min", "60s",
          "How long a peer's node may be unreachable before operations that name the peer fail"},
         read_peer_timeout},
    Knob{{"rails", "auto, or a whole number from 1 up", "auto",
          "The most rails that share one large message, up to 4. auto takes those nearest by NUMA. The other "
          "rails of the network stand by, whatever the number"},
         read_rails},
    Knob{{"repeat_writes", "yes or no", "no",
          "Repeat an RMA write of up to 64 bytes that a broken connection may or may not have delivered, "
          "instead of failing it. Safe unless targets poll for such writes, as OpenSHMEM programs do"},
         read_word<&Settings::repeat_writes, switch_words>},
    Knob{{"progress", "auto, manual or thread", "auto",
          "When a helper thread makes progress for a process that is computing: when a peer waits, never, or "
          "at every packet"},
         read_word<&Settings::progress, progress_words>},
    Knob{{"gpu", "yes or no", "yes", "Offer FI_HMEM where NVIDIA's driver is installed"},
         read_word<&Settings::gpu, switch_words>},
    Knob{{"gpu_ipc", "yes or no", "yes",
          "Copy straight between GPU buffers on one node. no stages them through host memory"},
         read_word<&Settings::gpu_ipc, switch_words>},
    Knob{{"gpu_direct", "yes or no", "yes",
          "Let the adapter reach GPU memory, once that has passed a self-test. no stages it through host "
          "memory. Overrides FI_HMEM_DISABLE_P2P"},
         read_word<&Settings::gpu_direct, switch_words>,
         "FI_HMEM_DISABLE_P2P",
         read_word<&Settings::gpu_direct, opposite_switch_words>},
    Knob{{"gpu_cache_max_size", "auto, off, unlimited, or a size such as 65536, 64K, 64MiB or 1.5G", "auto",
          "The most GPU memory that each of the caches of IPC mappings and of registrations keeps. auto is a "
          "quarter of the GPU's memory"},
         read_cache_limit<&Settings::gpu_cache_max_bytes, parse_bytes>},
    Knob{{"name", "pinion, or the name of a core provider such as tcp", "pinion",
          "The provider name to go by, in place of libfabric's own provider of that name, for programs with "
          "a fixed list of names"},
         check_alias},
    Knob{{"stats", "yes or no", "no", "Print a summary of the counters at close"},
         read_word<&Settings::stats, switch_words>},
    Knob{{"trace", "yes, no, or a file's path, in which %h stands for the host and %p for the process id",
          "no",
          "Record cache and request events in this file, for pinion trace. yes names pinion.%h.%p.trace in "
          "the working directory"},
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

std::string_view value_of(const std::string& variable) {
  const char* value = std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe): there is no other way
  return trimmed(value != nullptr ? value : "");
}

std::string as_one_message(const std::vector<std::string>& sentences) {
  std::string all;
  for (const std::string& sentence : sentences) {
    if (!all.empty()) all += all.ends_with('?') ? " Also, " : ". Also, ";
    all += sentence;
  }
  return all;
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
  const std::string all = as_one_message(misspelt_settings());
  const size_t hash = std::hash<std::string>{}(all);
  if (last_hash.exchange(hash) != hash && !all.empty()) PINION_WARN("{}", all);
}

}  // namespace

Settings read_valid_settings(std::vector<std::string>& refusals) {
  Settings settings;
  for (const Knob& knob : knobs) {
    std::string variable = variable_of(knob);
    const bool falls_back = value_of(variable).empty() && knob.fallback != nullptr;
    if (falls_back) variable = knob.fallback;
    const auto read = falls_back ? knob.read_fallback : knob.read;
    const std::string_view text = value_of(variable);
    if (text.empty() || read(text, settings) || usual_word(text) == "default") continue;
    const std::string shown = text.size() > 80 ? std::string(text.substr(0, 77)) + "..." : std::string(text);
    refusals.push_back(fmt::format("{}={} is not valid: use {}", variable, shown, knob.description.accepted));
  }
  return settings;
}

Settings read_settings() {
  warn_about_misspellings();
  std::vector<std::string> refusals;
  Settings settings = read_valid_settings(refusals);
  if (!refusals.empty()) throw Error(FI_EINVAL, as_one_message(refusals));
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

const std::string& provider_alias() {
  static const auto* alias = [] {
    const std::string name = lower_case(value_of("FI_PINION_NAME"));
    return new std::string(is_core_name(name) && name != "pinion" && name != "default" ? name : "");
  }();
  return *alias;
}

std::span<const SettingDescription> setting_descriptions() noexcept { return descriptions; }

const char* name_of(MonitorChoice choice) noexcept {
  const auto* word = std::ranges::find(monitor_words, choice, &Word<MonitorChoice>::second);
  return word != std::end(monitor_words) ? word->first.data() : "unknown";
}

}  // namespace pinion
