// The open objects of one class in this process, oldest first. Handles that may be stale are looked up here
// before they are trusted. A forked child cannot use its parent's objects, so it starts with none, after
// calling leave_parent() on each if the class has that.
#pragma once

#include <mutex>

#include "base/containers/list.h"
#include "base/os/fork.h"

namespace pinion {

template <class T>
class OpenObjects {
 public:
  // Lists an object for as long as it lives. Make it the last member, so that the object is whole meanwhile.
  class Entry {
   public:
    explicit Entry(T& object) noexcept : object_(&object) {
      const std::lock_guard guard(get().mutex_);
      get().entries_.push_back(*this);
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() {
      const std::lock_guard guard(get().mutex_);
      hook_.unlink();
    }

   private:
    friend OpenObjects;

    T* object_;
    ListHook hook_;
  };

  // Null if none matches.
  template <class Match>
  static T* first(Match matches) {
    const std::lock_guard guard(get().mutex_);
    for (const Entry& entry : get().entries_) {
      if (matches(*entry.object_)) return entry.object_;
    }
    return nullptr;
  }
  static T* first() {
    return first([](const T&) { return true; });
  }

  template <class Visit>
  static void for_each(Visit visit) {
    const std::lock_guard guard(get().mutex_);
    for (const Entry& entry : get().entries_) visit(*entry.object_);
  }

 private:
  OpenObjects() noexcept {
    at_fork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); }, [] { get().start_child(); });
  }

  void start_child() noexcept {
    entries_.clear_and_dispose([]([[maybe_unused]] Entry* entry) {
      if constexpr (requires { &T::leave_parent; }) entry->object_->leave_parent();
    });
    mutex_.unlock();
  }

  // Never destroyed: libfabric calls into the provider after static destructors have run.
  static OpenObjects& get() noexcept {
    alignas(OpenObjects) static std::byte storage[sizeof(OpenObjects)];
    static auto* const all = new (storage) OpenObjects;
    return *all;
  }

  std::mutex mutex_;
  List<Entry, &Entry::hook_> entries_;
};

}  // namespace pinion
