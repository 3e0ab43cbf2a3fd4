// An engine, with its links and port, that several endpoints of a domain use; and a domain's list of them.
// Every call here, the destructors too, needs the domain's lock and no other.
#pragma once

#include <memory>
#include <vector>

#include "base/address.h"
#include "core/address_table.h"
#include "link/open_links.h"
#include "prov/wait/running_endpoint.h"

namespace pinion {

class Av;
class Domain;
class PeerObserver;

class SharedPort {
 public:
  // For the endpoints of a shared transmit context. Throws Error.
  SharedPort(Domain& domain, LinkSet links, Av& addresses);
  virtual ~SharedPort();

  [[nodiscard]] const Address& name() const noexcept { return name_; }
  [[nodiscard]] GroupLock& lock() noexcept { return lock_; }
  [[nodiscard]] Engine& engine() const noexcept { return *engine_; }
  [[nodiscard]] ProgressSource& source() const noexcept { return *source_; }

 protected:
  // A derived class then opens the engine, starts what drives it, and stops that first in its destructor.
  explicit SharedPort(Domain& domain, Av* addresses = nullptr);
  void open(LinkSet links, PeerObserver* observer);
  void start(ProgressSource& source);
  void stop() noexcept;

 private:
  [[nodiscard]] RunningEndpoint running() noexcept { return {engine_.get(), source_, &lock_}; }

  Domain& domain_;
  Av* addresses_;
  GroupLock lock_;
  Address name_;
  AddressTable no_addresses_;
  std::unique_ptr<Engine> engine_;
  ProgressSource* source_ = nullptr;
};

class SharedPorts {
 public:
  // What the endpoints of one port have in common. Connected endpoints have only the address.
  struct Key {
    Address source;
    const void* context = nullptr;
    const void* addresses = nullptr;

    bool operator==(const Key&) const = default;
  };

  // Calls `open` if there is none. A port closes with its last endpoint, unless it is a context's: that one
  // keeps its connections for the next.
  template <class Open>
  std::shared_ptr<SharedPort> find(const Key& key, Open open) {
    std::erase_if(entries_, [](const Entry& entry) { return entry.port.expired(); });
    for (const Entry& entry : entries_) {
      if (entry.key == key) return entry.port.lock();
    }
    std::shared_ptr<SharedPort> port = open();
    entries_.push_back({key, port, key.context != nullptr ? port : nullptr});
    return port;
  }
  // A context or an address vector is closing.
  void drop(const void* object) noexcept {
    std::erase_if(entries_, [object](const Entry& entry) {
      return entry.key.context == object || entry.key.addresses == object;
    });
  }

 private:
  struct Entry {
    Key key;
    std::weak_ptr<SharedPort> port;
    std::shared_ptr<SharedPort> kept;
  };

  std::vector<Entry> entries_;
};

}  // namespace pinion
