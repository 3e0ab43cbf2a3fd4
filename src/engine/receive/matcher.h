// Pairs messages with receives, oldest first.
//
// Traffic that matches in order needs only the heads of two queues. Otherwise the search goes by pattern: the
// bits that a receive ignores, and whether it names a source. Under one pattern a match is an equal hash. So
// a message looks once for each pattern among the receives, and a receive looks in an index of the messages
// under its own pattern.
#pragma once

#include <boost/container/static_vector.hpp>
#include <cstddef>
#include <cstdint>

#include "engine/peer/peer.h"

namespace pinion {

// Which messages a receive takes.
struct Selector {
  const Peer* peer;  // the source, or null for any
  uint64_t tag;
  uint64_t ignore;

  [[nodiscard]] bool takes(const Peer* from, uint64_t message_tag) const noexcept {
    return ((tag ^ message_tag) & ~ignore) == 0 && (peer == nullptr || peer == from->identity->source);
  }
};

inline Selector selector_of(const Receive& receive) noexcept {
  return {receive.peer, receive.tag, receive.ignore};
}

class Matcher {
 public:
  // With more patterns in use at once, a search is still right, but its cost grows with the queue. Each of
  // the messages' patterns costs memory for every message.
  static constexpr size_t max_receive_patterns = 64;
  static constexpr size_t max_message_patterns = 8;

  explicit Matcher(SlabHeap& heap) noexcept : receives_(heap), messages_(heap) {}

  void add(Receive& receive) noexcept {
    receive.sequence = next_sequence_++;
    receives_.push_back(receive);
  }
  void remove(Receive& receive) noexcept { receives_.remove(receive); }
  // The oldest receive that takes the message.
  [[nodiscard]] Receive* find_receive(const Peer* from, uint64_t tag) noexcept {
    if (receives_.empty()) return nullptr;
    Receive& oldest = receives_.front();
    return selector_of(oldest).takes(from, tag) ? &oldest : search_receives(from, tag);
  }
  [[nodiscard]] Receive* find_by_context(const void* context) noexcept;
  [[nodiscard]] Receive* oldest_receive() noexcept {
    return receives_.empty() ? nullptr : &receives_.front();
  }

  void add(UnexpectedMessage& message) noexcept { messages_.push_back(message); }
  void remove(UnexpectedMessage& message) noexcept { messages_.remove(message); }
  [[nodiscard]] bool has_messages() const noexcept { return !messages_.empty(); }
  // Hands each message that `unwanted` accepts to `dispose`, after removing it.
  void remove_messages(auto unwanted, auto dispose) noexcept { messages_.remove_if(unwanted, dispose); }
  // The oldest message that the selector takes.
  [[nodiscard, gnu::always_inline]] UnexpectedMessage* find_message(Selector selector) noexcept {
    if (messages_.empty()) return nullptr;
    UnexpectedMessage& oldest = messages_.front();
    return selector.takes(oldest.peer, oldest.tag)
               ? &oldest
               : search_messages(selector.peer, selector.tag, selector.ignore);
  }

  // The announcement of this source, on the peer's present connection.
  [[nodiscard]] UnexpectedMessage* find_announced(const Peer& from, uint64_t source) noexcept;

  // Gives back the memory of indexes that have outgrown their queues.
  void trim() noexcept {
    receives_.trim();
    messages_.trim();
  }

 private:
  struct Pattern {
    uint64_t ignore;
    bool names_source;

    [[nodiscard]] uint64_t hash(const Peer* source, uint64_t tag) const noexcept;
    bool operator==(const Pattern&) const = default;
  };
  enum ReceiveIndex : uint8_t { by_selector, by_context, receive_index_count };
  static constexpr size_t by_source =
      max_message_patterns;  // the messages' index after those of the patterns

  Receive* search_receives(const Peer* from, uint64_t tag) noexcept;
  UnexpectedMessage* search_messages(const Peer* peer, uint64_t tag, uint64_t ignore) noexcept;

  uint64_t next_sequence_ = 0;
  IndexedQueue<Receive, receive_index_count> receives_;
  IndexedQueue<UnexpectedMessage, max_message_patterns + 1> messages_;
  // Of every receive that has been in the index, and of each index of the messages.
  boost::container::static_vector<Pattern, max_receive_patterns> receive_patterns_;
  boost::container::static_vector<Pattern, max_message_patterns> message_patterns_;
};

}  // namespace pinion
