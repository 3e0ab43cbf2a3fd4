#include "engine/receive/matcher.h"

#include <algorithm>

namespace pinion {

uint64_t Matcher::Pattern::hash(const Peer* source, uint64_t tag) const noexcept {
  const uint64_t who = names_source ? reinterpret_cast<uintptr_t>(source) : 0;
  return (tag & ~ignore) + (who + ignore) * 0xff51afd7ed558ccd;
}

Receive* Matcher::search_receives(const Peer* from, uint64_t tag) noexcept {
  const auto takes = [&](const Receive& receive) { return selector_of(receive).takes(from, tag); };
  bool too_many = false;
  const bool indexed = receives_.update(by_selector, [&](const Receive& receive) {
    const Pattern pattern{receive.ignore, receive.peer != nullptr};
    if (std::ranges::find(receive_patterns_, pattern) == receive_patterns_.end()) {
      too_many = receive_patterns_.size() == max_receive_patterns;
      if (!too_many) receive_patterns_.push_back(pattern);
    }
    return pattern.hash(receive.peer, receive.tag);
  });
  if (too_many) {
    // Some may be of receives that are long gone, so the next search starts afresh.
    receives_.clear_indexes();
    receive_patterns_.clear();
  }
  if (!indexed || too_many) return receives_.scan(takes);

  Receive* oldest = nullptr;
  for (const Pattern& pattern : receive_patterns_) {
    Receive* found = receives_.find(by_selector, pattern.hash(from->identity->source, tag), takes);
    if (found != nullptr && (oldest == nullptr || found->sequence < oldest->sequence)) oldest = found;
  }
  return oldest;
}

Receive* Matcher::find_by_context(const void* context) noexcept {
  return receives_.find_key(by_context, reinterpret_cast<uintptr_t>(context), [](const Receive& receive) {
    return reinterpret_cast<uintptr_t>(receive.context);
  });
}

UnexpectedMessage* Matcher::find_announced(const Peer& from, uint64_t source) noexcept {
  constexpr auto announced = UnexpectedMessage::Form::announced;
  const auto is_it = [&](UnexpectedMessage& message) {
    return message.peer == &from && message.form == announced &&
           message.announcement().stream.source == source &&
           message.announcement().connection == from.outbox->connection;
  };
  const auto hash_of = [](UnexpectedMessage& message) {
    return message.form == announced
               ? reinterpret_cast<uintptr_t>(message.peer) + message.announcement().stream.source
               : reinterpret_cast<uintptr_t>(&message);
  };
  return messages_.search(by_source, hash_of, reinterpret_cast<uintptr_t>(&from) + source, is_it);
}

UnexpectedMessage* Matcher::search_messages(const Peer* peer, uint64_t tag, uint64_t ignore) noexcept {
  const Pattern pattern{ignore, peer != nullptr};
  auto index = static_cast<size_t>(std::ranges::find(message_patterns_, pattern) - message_patterns_.begin());
  if (index == max_message_patterns) {
    messages_.clear_indexes();
    message_patterns_.clear();
    index = 0;
  }
  if (index == message_patterns_.size()) message_patterns_.push_back(pattern);

  const auto taken = [selector = Selector{peer, tag, ignore}](const UnexpectedMessage& message) {
    return selector.takes(message.peer, message.tag);
  };
  const auto hash_of = [&](const UnexpectedMessage& message) {
    return pattern.hash(message.peer->identity->source, message.tag);
  };
  return messages_.search(index, hash_of, pattern.hash(peer, tag), taken);
}

}  // namespace pinion
