// The open objects of one class, oldest first. Applications pass handles that may be stale, and these are
// looked up here before they are trusted.
#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/os/fork.h"

namespace pinion {

template <class T>
class OpenObjects {
 public:
  // Lists an object for as long as it lives. Make it the last member, so that the object is whole meanwhile.
  class Entry {
   public:
    explicit Entry(T& object) : object_(&object) {
      const std::lock_guard guard(get().mutex_);
      get().objects_.push_back(object_);
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() {
      const std::lock_guard guard(get().mutex_);
      std::erase(get().objects_, object_);
    }

   private:
    T* object_;
  };

  // Null if none matches.
  template <class Match>
  static T* first(Match matches) {
    const std::lock_guard guard(get().mutex_);
    const auto found =
        std::ranges::find_if(get().objects_, [&](const T* object) { return matches(*object); });
    return found != get().objects_.end() ? *found : nullptr;
  }
  static T* first() {
    return first([](const T&) { return true; });
  }
  template <class Visit>
  static void for_each(Visit visit) {
    const std::lock_guard guard(get().mutex_);
    for (T* object : get().objects_) visit(*object);
  }

 private:
  // A forked child cannot use its parent's objects, so it starts with none.
  OpenObjects() {
    at_fork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
            [] {
              get().objects_.clear();
              get().mutex_.unlock();
            });
  }
  static OpenObjects& get() {
    static auto* all = new OpenObjects;
    return *all;
  }

  std::mutex mutex_;
  std::vector<T*> objects_;
};

}  // namespace pinion
