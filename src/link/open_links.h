// Opens the links of one endpoint, or holds ports for the contexts of a scalable one.
#pragma once

#include <memory>
#include <vector>

#include "base/address.h"
#include "base/os/file_descriptor.h"
#include "config/settings.h"
#include "link/link.h"

namespace pinion {

class VerbsDomain;

struct LinkSet {
  Address name;
  std::vector<std::unique_ptr<Link>> links;  // in order of preference: self, local, verbs
};

// Opens an endpoint's links on one port, which is held on the local link even when that is not used.
// `name` has a concrete IP, of the adapter if there is one; port 0 picks a free port. `verbs` may be null.
// Throws Error.
LinkSet open_links(Address name, VerbsDomain* verbs, const Settings& settings);

// Leaves the other endpoints of this node to the adapter. False, with nothing changed, if there is none.
// Throws Error.
[[nodiscard]] bool turn_off_shared_memory(LinkSet& set);

// A port whose links are not open yet. It costs a descriptor for each link, and dials to it wait.
class HeldPort {
 public:
  // `verbs_link` may be null. Throws Error.
  HeldPort(const Address& name, FileDescriptor socket, std::unique_ptr<Link> verbs_link, LinkChoice choice);
  HeldPort(HeldPort&&) = default;
  ~HeldPort();

  [[nodiscard]] const Address& name() const noexcept { return name_; }
  // Throws Error.
  [[nodiscard]] LinkSet open(uint16_t context) &&;

 private:
  Address name_;
  FileDescriptor socket_;
  std::unique_ptr<Link> verbs_link_;
  LinkChoice choice_;
};

// Holds `count` ports in a row, from that of `first`. The rest is as for open_links.
std::vector<HeldPort> hold_ports(Address first, size_t count, VerbsDomain* verbs, const Settings& settings);

}  // namespace pinion
