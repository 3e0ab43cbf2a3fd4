// Chooses a port that every link can hold.
#include "link/open_links.h"

#include <optional>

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
  void tick(uint64_t /*now_ns*/) noexcept override {}
  [[nodiscard]] bool needs_tick() const noexcept override { return false; }
  int wait_fd() override { return -1; }
  bool prepare_sleep() noexcept override { return true; }

 private:
  FileDescriptor socket_;
};

// Empty if another endpoint of this node holds the port.
std::optional<LinkSet> try_open(Address name, VerbsDomain* verbs, LinkChoice choice) {
  std::unique_ptr<Link> verbs_link = verbs != nullptr ? verbs->open_link(name) : nullptr;
  if (name.port == 0) name.port = random_port();
  FileDescriptor socket = local::bind_name(name);
  if (!socket) return std::nullopt;

  LinkSet set{.name = name};
  set.links.push_back(open_self_link(name));
  if (choice == LinkChoice::verbs) {
    set.links.push_back(std::make_unique<PortHolder>(std::move(socket)));
  } else {
    set.links.push_back(open_local_link(std::move(socket), name));
  }
  if (verbs_link) set.links.push_back(std::move(verbs_link));
  return set;
}

}  // namespace

LinkSet open_links(Address name, VerbsDomain* verbs, const Settings& settings) {
  if (settings.link == LinkChoice::local) verbs = nullptr;
  for (int attempt = 0; attempt < max_port_attempts; ++attempt) {
    if (auto set = try_open(name, verbs, settings.link)) return std::move(*set);
    if (name.port != 0) {
      throw Error(FI_EADDRINUSE, "another endpoint of this node holds " + name.text());
    }
  }
  throw Error(FI_EADDRINUSE, "found no free port in " + std::to_string(max_port_attempts) + " attempts");
}

}  // namespace pinion
