#include "test/sim/rank.h"

#include <fmt/core.h>
#include <poll.h>

#include "memory/gpu/gpu_process.h"

namespace pinion::sim {

std::vector<Adapter> rails_of(const Node& node, size_t home) {
  std::vector<Adapter> rails;
  for (const Nic& nic : node.nics) {
    if (nic.removed) continue;
    rails.insert(&nic == &node.nics[home] ? rails.begin() : rails.end(),
                 {.device = nic.name, .addresses = {nic.ip}, .subnets = {nic.subnet}});
  }
  return rails;
}

Window::Window(Rank& rank, size_t length, Access access, bool counted, bool pinned)
    : owner(rank), memory(rank.buffers, length) {
  const Rank::Entry entry(owner);
  Pin pin;
  RegionTerms terms;
  RegistrationCache& cache = owner.domain_->cache();
  // A region that cannot be pinned still works, as packets.
  if (pinned) {
    std::ignore = owner.regions_.mode().is_basic()
                      ? cache.register_exact(memory.data(), length, access, pin)
                      : cache.lease(memory.data(), length, access, true, terms.lease);
  }
  region_ = &owner.regions_.insert(reinterpret_cast<uintptr_t>(memory.data()), length, access, std::move(pin),
                                   counted, std::move(terms));
  address_ = region_->remote_address;
  key = region_->key;
  owner.windows_.push_back(*this);
}

void Window::close() {
  if (!is_open()) return;
  owner.close_region(*std::exchange(region_, nullptr));
  hook.unlink();
}

Rank::Rank(Seat& place, const Settings& chosen, MrMode mode, Arena& arena)
    : seat(place),
      process(world().spawn(place.node)),
      settings(chosen),
      buffers(arena, process),
      domain_(open_domain()),
      device_paths_(std::in_place, settings, &domain_->device_registrar()),
      regions_(mode, &*device_paths_) {
  const Entry entry(*this);
  LinkSet links{.name = seat.address};
  links.links.push_back(domain_->open_link(links.name));
  engine_ = std::make_unique<Engine>(std::move(links), settings, addresses, regions_,
                                     Bindings{.transmit_queue = &completions,
                                              .receive_queue = &completions,
                                              .sends = &transmits,
                                              .writes = &transmits,
                                              .reads = &transmits});
}

std::unique_ptr<VerbsDomain> Rank::open_domain() {
  const Entry entry(*this);
  return VerbsDomain::open(rails_of(seat.node, seat.home), settings);
}

Region& Rank::open_gpu_region(Range range) {
  constexpr Access access = Access::local_write | Access::remote_read | Access::remote_write;
  const Entry entry(*this);
  Gpu& gpu = *GpuProcess::get()->gpu;
  GpuBuffer buffer;
  Pin pin;
  if (gpu.find(range.address(), buffer) == 0)
    std::ignore = device_paths_->direct()->pin(gpu, *buffer.context, range, access, pin);
  return regions_.insert(range.start, range.size(), access, std::move(pin), false, {.kind = MemoryKind::gpu});
}

void Rank::close_region(Region& region) {
  const Entry entry(*this);
  if (is_open()) engine_->region_closing(region);
  regions_.remove(region);
}

void Rank::close() {
  {
    const Entry entry(*this);
    engine_.reset();
  }
  while (!windows_.empty()) windows_.front().close();
  const Entry entry(*this);
  device_paths_.reset();
  domain_.reset();
}

bool Rank::progress() {
  const Entry entry(*this);
  return engine_->progress();
}

void Rank::try_to_sleep() {
  sleeping_on_ = call([](Engine& engine) {
    const int fd = engine.wait_fd();
    return engine.prepare_sleep() ? fd : -1;
  });
}

bool Rank::is_asleep() {
  pollfd wanted{.fd = sleeping_on_, .events = POLLIN};
  if (sleeping_on_ >= 0 && (process.alarm_ns <= world().now() || poll(&wanted, 1, 0) != 0)) sleeping_on_ = -1;
  return sleeping_on_ >= 0;
}

fi_addr_t Rank::index_of(const Seat& peer) {
  const auto [entry, is_new] = indices_.try_emplace(peer.number);
  if (!is_new) return entry->second;
  return entry->second = call([&](Engine& engine) {
           const fi_addr_t index = addresses.insert(peer.address);
           engine.address_inserted(index);
           return index;
         });
}

void Rank::forget(const Seat& peer) {
  const auto entry = indices_.extract(peer.number);
  if (entry.empty()) return;
  call([&](Engine& engine) {
    addresses.remove(entry.mapped());
    engine.address_removed(entry.mapped());
  });
}

std::string Rank::census() {
  constexpr size_t most_listed = 12;
  const std::vector<CensusEntry> entries = engine_->census();
  std::string text;
  for (const CensusEntry& entry : std::span(entries).first(std::min(entries.size(), most_listed))) {
    text += fmt::format("\n  {} has a {} of {} bytes, {}, waiting for {}, with {}{}", seat.address.text(),
                        name_of(entry.kind), entry.length, name_of(entry.state), name_of(entry.waiting_for),
                        entry.peer ? entry.peer->text() : "anybody", entry.orphaned ? ", orphaned" : "");
  }
  if (entries.size() > most_listed) text += fmt::format("\n  and {} more", entries.size() - most_listed);
  return text;
}

}  // namespace pinion::sim
