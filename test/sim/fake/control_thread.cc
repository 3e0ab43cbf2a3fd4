// Replaces base/control_thread.cc: handlers run between the world's steps, late and in a seeded order.
#include "core/control_thread.h"

#include <unordered_map>
#include <utility>
#include <vector>

#include "base/error.h"
#include "test/sim/fake/readiness.h"
#include "test/sim/fake/world.h"

namespace pinion {
namespace {

struct Watch {
  sim::Process* process;
  std::shared_ptr<std::function<void()>> handler;
  bool paused = false;
};

// By descriptor, which also serves as a watch's id: the fake never uses one twice.
std::unordered_map<uint64_t, Watch>& watches() {
  static std::unordered_map<uint64_t, Watch> instance;
  return instance;
}

bool in_handler = false;

}  // namespace

ControlWatch::ControlWatch(int fd, std::function<void()> handler) : id_(fd) {
  const sim::RunAs simulator(nullptr);
  if (sim::Readiness::find(fd) == nullptr || watches().contains(id_)) {
    throw Error(FI_EINVAL, "the simulator watches only its own descriptors, once each");
  }
  watches()[id_] = {simulator.previous(), std::make_shared<std::function<void()>>(std::move(handler))};
}

ControlWatch::ControlWatch(ControlWatch&& other) noexcept : id_(std::exchange(other.id_, 0)) {}

ControlWatch& ControlWatch::operator=(ControlWatch&& other) noexcept {
  ControlWatch old(std::move(other));
  std::swap(id_, old.id_);
  return *this;
}

void ControlWatch::pause() const noexcept { watches().find(id_)->second.paused = true; }

bool ControlWatch::resume() const noexcept {
  watches().find(id_)->second.paused = false;
  return true;
}

ControlWatch::~ControlWatch() {
  if (id_ == 0) return;
  const sim::RunAs simulator(nullptr);
  if (sim::Readiness::find(static_cast<int>(id_)) == nullptr) {
    sim::world().violation("a descriptor was closed before its watch ended");
  }
  watches().erase(id_);
}

bool sim::run_control_threads() {
  if (in_handler) return false;
  std::vector<int> ready(Readiness::readable_descriptors().begin(), Readiness::readable_descriptors().end());
  world().random.shuffle(ready);
  bool busy = false;
  in_handler = true;
  for (const int fd : ready) {
    const auto found = watches().find(fd);
    if (found == watches().end() || found->second.paused) continue;
    const Watch watch = found->second;
    if (!watch.process->runs()) continue;
    busy = true;
    if (world().random.chance(0.5)) continue;
    watch.process->stir();
    const RunAs owner(watch.process);
    watch.process->in_handler = true;
    (*watch.handler)();
    watch.process->in_handler = false;
  }
  in_handler = false;
  return busy;
}

}  // namespace pinion
