// The entry point. It runs in every process that uses libfabric, so it opens and starts nothing.
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

#include "config/alias.h"
#include "config/settings.h"
#include "observe/run_report.h"
#include "prov/getinfo.h"
#include "prov/objects/fabric.h"
#include "prov/offer.h"
#include "prov/wait/helper_thread.h"

namespace pinion {
namespace {

// Takes the place of `provider` under FI_PINION_NAME. Settings and log lines keep Pinion's own name.
fi_provider alias;

void announce_alias() {
  static std::atomic<bool> announced{false};
  if (alias.name == nullptr || announced.exchange(true)) return;
  PINION_WARN("FI_PINION_NAME={0}: the provider named {0} is Pinion, and talks only to Pinion", alias.name);
}

int getinfo(uint32_t version, const char* node, const char* service, uint64_t flags, const fi_info* hints,
            fi_info** info) noexcept {
  return shielded([&] {
    *info = get_info(version, node, service, flags, hints).release();
    if (*info != nullptr) announce_alias();
    return *info != nullptr ? 0 : -FI_ENODATA;
  });
}

int open_fabric(fi_fabric_attr* attributes, fid_fabric** fabric, void* context) noexcept {
  return shielded([&] {
    require(attributes != nullptr && fabric != nullptr, FI_EINVAL, "a fabric needs attributes and a place");
    require(attributes->name == nullptr || is_fabric_name(attributes->name), FI_ENODATA,
            "there is no fabric of that name");
    *fabric = new Fabric(context);
    return 0;
  });
}

void cleanup() noexcept {
  shielded([] { HelperThread::finish_all(); });
  log_repeat_counts();
  set_log_sink(nullptr);
}

fi_provider provider{.version = FI_VERSION(0, 1),
                     .name = provider_name,
                     .getinfo = getinfo,
                     .fabric = open_fabric,
                     .cleanup = cleanup};

fi_log_level level_of(LogLevel level) noexcept {
  if (level == LogLevel::warn) return FI_LOG_WARN;
  return level == LogLevel::info ? FI_LOG_INFO : FI_LOG_DEBUG;
}

constexpr LogSink libfabric_log{
    .enabled =
        [](LogLevel level) noexcept { return fi_log_enabled(&provider, level_of(level), FI_LOG_CORE) != 0; },
    .write =
        [](LogLevel level, const LogSite& site, const char* line) noexcept {
          fi_log(&provider, level_of(level), FI_LOG_CORE, site.function, site.line, "%s\n", line);
        }};

// fi_getinfo reports an unreadable setting, so that programs which never use Pinion hear nothing of it.
fi_provider* provider_or_alias() noexcept {
  shielded([] {
    if (provider_alias().empty()) return;
    alias = provider;
    alias.name = provider_alias().c_str();
    alias.version =
        FI_VERSION(0x7fff, 0);  // of two providers with one name, libfabric shows the later version
  });
  return alias.name != nullptr ? &alias : &provider;
}

}  // namespace
}  // namespace pinion

extern "C" [[gnu::visibility("default")]] fi_provider* fi_prov_ini() {
  for (const pinion::SettingDescription& setting : pinion::setting_descriptions()) {
    fi_param_define(&pinion::provider, setting.name, FI_PARAM_STRING, "%s (%s; default: %s)", setting.help,
                    setting.accepted, setting.preset);
  }
  // libfabric skips a provider that is older than the API asked for. Its structures grow only at the tail and
  // unknown capabilities are refused, so every API of the loaded library can be served.
  pinion::provider.fi_version = fi_version();
  pinion::set_log_sink(&pinion::libfabric_log);
  pinion::report_to_run(pinion::RunEvent::loaded);
  return pinion::provider_or_alias();
}
