#include "prov/nic_attributes.h"

#include <fmt/core.h>
#include <rdma/fi_errno.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <optional>

#include "base/os/files.h"

namespace pinion {
namespace {

struct NicFacts {
  std::string name, device_id, revision, vendor_id, driver, firmware;
  std::optional<fi_pci_attr> pci;
  std::string address, network_type;
  size_t mtu = 0;
  size_t speed = 0;
};

// The last in the device's path, since a sub-function hangs below its PCI function.
std::optional<fi_pci_attr> pci_address_in(const std::string& directory) {
  std::optional<fi_pci_attr> last;
  std::error_code error;
  for (const std::filesystem::path& part : std::filesystem::canonical(directory + "/device", error)) {
    fi_pci_attr pci{};
    if (std::sscanf(part.c_str(), "%4hx:%2hhx:%2hhx.%1hhx", &pci.domain_id, &pci.bus_id, &pci.device_id,
                    &pci.function_id) == 4) {
      last = pci;
    }
  }
  return last;
}

char* or_null(std::string& text) noexcept { return text.empty() ? nullptr : text.data(); }

class NicObject : public fid_nic {
 public:
  explicit NicObject(NicFacts facts)
      : fid_nic{{FI_CLASS_NIC, nullptr, &operations}, &device_, &bus_, &link_, nullptr},
        facts_(std::move(facts)),
        device_{or_null(facts_.name),      or_null(facts_.device_id), or_null(facts_.revision),
                or_null(facts_.vendor_id), or_null(facts_.driver),    or_null(facts_.firmware)},
        bus_{facts_.pci ? FI_BUS_PCI : FI_BUS_UNSPEC, {facts_.pci.value_or(fi_pci_attr{})}},
        link_{or_null(facts_.address), facts_.mtu, facts_.speed, FI_LINK_UP, or_null(facts_.network_type)} {}
  NicObject(const NicObject&) = delete;
  NicObject& operator=(const NicObject&) = delete;

 private:
  static const NicObject& of(const struct fid* handle) noexcept {
    return *static_cast<const NicObject*>(reinterpret_cast<const fid_nic*>(handle));
  }

  static int close(struct fid* handle) noexcept {
    delete &of(handle);
    return 0;
  }

  static int control(struct fid* handle, int command, void* argument) noexcept try {
    if (command != FI_DUP) return -FI_ENOSYS;
    *static_cast<fid_nic**>(argument) = new NicObject(of(handle).facts_);
    return 0;
  } catch (const std::bad_alloc&) {
    return -FI_ENOMEM;
  }

  // fi_tostr passes the text so far, and the room that is left behind it.
  static int append_text(const struct fid* handle, char* text, size_t room) noexcept try {
    std::snprintf(text + std::strlen(text), room, "%s", of(handle).text().c_str());
    return 0;
  } catch (const std::bad_alloc&) {
    return -FI_ENOMEM;
  }

  [[nodiscard]] std::string text() const {
    const auto line = [](const char* name, const auto& value) {
      return fmt::format("            {}: {}\n", name, value);
    };
    std::string all = "    nic:\n        fi_device_attr:\n" + line("name", facts_.name) +
                      line("device_id", facts_.device_id) + line("device_version", facts_.revision) +
                      line("vendor_id", facts_.vendor_id) + line("driver", facts_.driver) +
                      line("firmware", facts_.firmware) + "        fi_bus_attr:\n" +
                      line("bus_type", facts_.pci ? "FI_BUS_PCI" : "FI_BUS_UNKNOWN");
    if (const auto& pci = facts_.pci) {
      all += line("pci", fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci->domain_id, pci->bus_id, pci->device_id,
                                     pci->function_id));
    }
    return all + "        fi_link_attr:\n" + line("address", facts_.address) + line("mtu", facts_.mtu) +
           line("speed", facts_.speed) + line("state", "FI_LINK_UP") +
           line("network_type", facts_.network_type);
  }

  static inline fi_ops operations{
      .size = sizeof(fi_ops),
      .close = close,
      .bind = [](struct fid*, struct fid*, uint64_t) { return -FI_ENOSYS; },
      .control = control,
      .ops_open = [](struct fid*, const char*, uint64_t, void**, void*) { return -FI_ENOSYS; },
      .tostr = append_text};

  NicFacts facts_;
  fi_device_attr device_;
  fi_bus_attr bus_;
  fi_link_attr link_;
};

}  // namespace

fid_nic* describe_nic(const Port& port, bool with_pci_address, const std::string& root) {
  const std::string device = device_directory(root, port.device);
  const std::string interface = root + "/sys/class/net/" + without_label(port.interfaces.front().name);
  return new NicObject({.name = port.device,
                        .device_id = read_text(device + "/device/device"),
                        .revision = read_text(device + "/device/revision"),
                        .vendor_id = read_text(device + "/device/vendor"),
                        .driver = driver_in(device),
                        .firmware = read_text(device + "/fw_ver"),
                        .pci = with_pci_address ? pci_address_in(device) : std::nullopt,
                        .address = read_text(interface + "/address"),
                        .network_type = port.infiniband ? "InfiniBand" : "Ethernet",
                        .mtu = read_number(interface + "/mtu"),
                        .speed = port.bits_per_second});
}

}  // namespace pinion
