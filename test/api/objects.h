// For tests that open libfabric objects in a single process.
#pragma once

#include "api/harness/rank.h"

namespace pinion::test {

inline void alone(const std::function<void()>& body, Job job = {}) {
  job.ranks = 1;
  run_processes(job, [&](Process&) { body(); });
}

inline void with_domain(const std::function<void(Domain&)>& body, const Job& job = {}) {
  alone(
      [&] {
        Domain home;
        body(home);
      },
      job);
}

template <class T, class Parent, class Attributes>
Owned<T> opened(int (*open)(Parent*, Attributes*, T**, void*), const Owned<Parent>& parent,
                std::type_identity_t<Attributes> attributes = {}, Where where = {}) {
  T* object = nullptr;
  must(open(parent.get(), &attributes, &object, nullptr), where);
  return Owned<T>(object);
}

}  // namespace pinion::test
