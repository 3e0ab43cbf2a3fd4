// Chooses a port that every link can hold.
#include "link/open_links.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/system.h"
#include "link/local/handshake.h"
#include "link/local/local_link.h"
#include "link/self/self_link.h"
#include "link/verbs/verbs_domain.h"

namespace pinion {
namespace {

constexpr int max_port_attempts = 200;

// From Linux's default ephemeral range, which users avoid when they choose a port.
uint16_t random_port() noexcept { return static_cast<uint16_t>(32768 + (random_u64() % (61000 - 32768))); }

// Keeps the port from other endpoints of this node. Nobody listens, so their dials go on to the next link.
class PortHolder final : public Link {
 public:
  explicit PortHolder(FileDescriptor socket) noexcept : socket_(std::move(socket)) {}

  [[nodiscard]] LinkKind kind() const noexcept override { return LinkKind::local; }
  [[nodiscard]] bool accepts_connections() const noexcept override { return false; }
  void start(LinkListener& /*listener*/, TrafficStats& /*stats*/) override {}
  Channel* connect(const Address& /*address*/) override { return nullptr; }
  bool poll() noexcept override { return false; }
  bool prepare_sleep() noexcept override { return true; }

 private:
  FileDescriptor socket_;
};

// Throws Error, with FI_EADDRINUSE if the port is taken.
HeldPort hold(Address name, VerbsDomain* verbs, bool idle, LinkChoice choice) {
  const bool uses_verbs = verbs != nullptr && choice != LinkChoice::local;
  std::unique_ptr<Link> verbs_link = uses_verbs ? verbs->open_link(name, idle) : nullptr;
  if (name.port == 0) name.port = random_port();
  FileDescriptor socket = local::bind_name(name);
  if (!socket) throw Error(FI_EADDRINUSE, "another endpoint of this node holds " + name.text());
  return {name, std::move(socket), std::move(verbs_link), choice};
}

// If any port will do, repeats `attempt` until it has met none that is taken.
auto on_free_ports(const Address& wanted, auto attempt) {
  for (int count = 0; count < max_port_attempts; ++count) {
    try {
      return attempt();
    } catch (const Error& error) {
      if (error.code() != FI_EADDRINUSE || wanted.port != 0) throw;
    }
  }
  throw Error(FI_EADDRINUSE, "found no free port in " + std::to_string(max_port_attempts) + " attempts");
}

}  // namespace

HeldPort::HeldPort(const Address& name, FileDescriptor socket, std::unique_ptr<Link> verbs_link,
                   LinkChoice choice)
    : name_(name), socket_(std::move(socket)), verbs_link_(std::move(verbs_link)), choice_(choice) {
  if (choice != LinkChoice::verbs) local::start_listening(socket_);
}

HeldPort::~HeldPort() {
  if (socket_) local::stop_listening(socket_);
}

LinkSet HeldPort::open(uint16_t context) && {
  LinkSet set{.name = name_};
  set.links.push_back(open_self_link(name_));
  if (choice_ == LinkChoice::verbs) {
    set.links.push_back(std::make_unique<PortHolder>(std::move(socket_)));
  } else {
    set.links.push_back(open_local_link(std::move(socket_), name_));
  }
  if (verbs_link_) set.links.push_back(std::move(verbs_link_));
  for (const auto& link : set.links) link->set_context(context);
  return set;
}

LinkSet open_links(Address name, VerbsDomain* verbs, const Settings& settings) {
  return on_free_ports(name, [&] { return hold(name, verbs, /*idle=*/false, settings.link); }).open(0);
}

bool turn_off_shared_memory(LinkSet& set) {
  if (std::ranges::none_of(set.links, &Link::reaches_other_nodes)) return false;
  const auto link = std::ranges::find(set.links, LinkKind::local, &Link::kind);
  if (!(*link)->accepts_connections()) return true;
  *link = std::make_unique<PortHolder>(FileDescriptor());  // which frees the name
  *link = std::make_unique<PortHolder>(local::bind_name(set.name));
  return true;
}

std::vector<HeldPort> hold_ports(Address first, size_t count, VerbsDomain* verbs, const Settings& settings) {
  return on_free_ports(first, [&] {
    std::vector<HeldPort> ports;
    for (Address name = first; ports.size() < count; name.port = ports.back().name().port + 1) {
      if (!ports.empty() && name.port == 0)
        throw Error(FI_EADDRINUSE, "its contexts would need ports above 65535");
      ports.push_back(hold(name, verbs, /*idle=*/true, settings.link));
    }
    return ports;
  });
}

}  // namespace pinion
