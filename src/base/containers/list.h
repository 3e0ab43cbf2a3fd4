// Intrusive lists, which never allocate. An element leaves its list when it is destroyed.
#pragma once

#include <boost/intrusive/list.hpp>

namespace pinion {

using ListHook =
    boost::intrusive::list_member_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

template <class T, ListHook T::*Hook>
struct List : boost::intrusive::list<T, boost::intrusive::member_hook<T, ListHook, Hook>,
                                     boost::intrusive::constant_time_size<false>> {
  // Every poll asks this several times, and Boost's own makes two tests.
  [[nodiscard]] bool empty() const noexcept { return this->begin() == this->end(); }

  // Takes out and visits each element that is in it now. `visit` may destroy any element, and what it adds
  // waits for the next call.
  void drain(auto visit) {
    List due;
    due.splice(due.end(), *this);
    while (!due.empty()) {
      T& element = due.front();
      due.pop_front();
      visit(element);
    }
  }
};

}  // namespace pinion
