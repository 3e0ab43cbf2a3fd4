// The entry point. It runs in every process that uses libfabric, so it opens and starts nothing.
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

#include <cstring>

#include "config/settings.h"
#include "prov/getinfo.h"
#include "prov/objects/fabric.h"
#include "prov/offer.h"

namespace pinion {
namespace {

int getinfo(uint32_t version, const char* node, const char* service, uint64_t flags, const fi_info* hints,
            fi_info** info) noexcept {
  return shielded([&] {
    *info = get_info(version, node, service, flags, hints).release();
    return *info != nullptr ? 0 : -FI_ENODATA;
  });
}

int open_fabric(fi_fabric_attr* attributes, fid_fabric** fabric, void* context) noexcept {
  return shielded([&] {
    require(attributes != nullptr && fabric != nullptr, FI_EINVAL, "a fabric needs attributes and a place");
    require(attributes->name == nullptr || std::strcmp(attributes->name, provider_name) == 0, FI_ENODATA,
            "there is no fabric of that name");
    *fabric = new Fabric(context);
    return 0;
  });
}

void cleanup() noexcept {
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
  return &pinion::provider;
}
