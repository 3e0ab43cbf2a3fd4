#include "prov/objects/shared_port.h"

#include "engine/engine.h"
#include "prov/objects/av.h"
#include "prov/objects/domain.h"

namespace pinion {

SharedPort::SharedPort(Domain& domain, Av* addresses) : domain_(domain), addresses_(addresses) {}

SharedPort::SharedPort(Domain& domain, LinkSet links, Av& addresses) : SharedPort(domain, &addresses) {
  open(std::move(links), nullptr);
  start(*engine_);
}

SharedPort::~SharedPort() { stop(); }

void SharedPort::open(LinkSet links, PeerObserver* observer) {
  name_ = links.name;
  engine_ = std::make_unique<Engine>(std::move(links), domain_.settings(),
                                     addresses_ != nullptr ? addresses_->table() : no_addresses_,
                                     domain_.regions(), Bindings{.observer = observer});
}

void SharedPort::start(ProgressSource& source) {
  domain_.prepare_for(lock_);
  const Guard guard(lock_, Guard::visit);
  source_ = &source;
  if (addresses_ != nullptr) addresses_->attach(running());
  domain_.attach(running());
  guard.wake_sleepers();
}

void SharedPort::stop() noexcept {
  if (!engine_) return;
  shielded([this] {
    const Guard guard(lock_, Guard::visit);
    if (source_ != nullptr) domain_.detach(running());
    if (addresses_ != nullptr) {
      addresses_->detach(running());
      if (domain_.settings().stats) print_summary(engine_->stats());
    }
    engine_.reset();
    guard.wake_sleepers();
  });
}

}  // namespace pinion
