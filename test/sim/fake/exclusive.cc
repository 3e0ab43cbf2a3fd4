// The simulator's one lock, and how it is hidden from ThreadSanitizer.
#include "test/sim/fake/exclusive.h"

#include <mutex>

#include "test/sim/fake/world.h"

#ifdef __SANITIZE_THREAD__
// NOLINTBEGIN(readability-identifier-naming): the sanitizer's names
extern "C" {
void AnnotateIgnoreReadsBegin(const char* file, int line);  // writes too
void AnnotateIgnoreReadsEnd(const char* file, int line);
void AnnotateIgnoreSyncBegin(const char* file, int line);
void AnnotateIgnoreSyncEnd(const char* file, int line);
}
// NOLINTEND(readability-identifier-naming)
#endif

namespace pinion::sim {
namespace {

std::recursive_mutex simulator_mutex;

void hide_from_sanitizer([[maybe_unused]] bool hide) noexcept {
#ifdef __SANITIZE_THREAD__
  (hide ? AnnotateIgnoreReadsBegin : AnnotateIgnoreReadsEnd)(__FILE__, __LINE__);
  (hide ? AnnotateIgnoreSyncBegin : AnnotateIgnoreSyncEnd)(__FILE__, __LINE__);
#endif
}

}  // namespace

Exclusive::Exclusive() noexcept : locked_(world_exists() && world().threaded_process != nullptr) {
  if (!locked_) return;
  hide_from_sanitizer(true);
  simulator_mutex.lock();
}

Exclusive::~Exclusive() {
  if (!locked_) return;
  simulator_mutex.unlock();
  hide_from_sanitizer(false);
}

}  // namespace pinion::sim
