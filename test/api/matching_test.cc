// Which receive gets which message: tags, sources, peeks, cancels, truncation and multi-receive buffers.
#include <algorithm>
#include <list>

#include "api/transfers.h"

namespace pinion::test {
namespace {

struct Wanted {
  fi_addr_t source = FI_ADDR_UNSPEC;
  uint64_t tag = 0;
  uint64_t ignore = 0;
};

Completion probe(Rank& r, fi_context2& context, Wanted wanted, uint64_t flags, std::span<uint8_t> room = {},
                 Where where = {}) {
  const iovec buffer{room.data(), room.size()};
  const fi_msg_tagged message{
      &buffer, nullptr, room.empty() ? 0U : 1U, wanted.source, wanted.tag, wanted.ignore, &context, 0};
  r.post([&] { return fi_trecvmsg(r.ep, &message, flags | FI_COMPLETION); }, where);
  return r.result(&context, where);
}

// For each size, rank 0 sends one message with tag 5 and CQ data, and `receive` finds it waiting.
void with_waiting_message(const std::function<void(Rank&, size_t)>& receive) {
  run_ranks([&](Rank& r) {
    for (const size_t size : size_classes()) {
      SCOPED_TRACE(size);
      if (r.rank == 0) {
        Bytes bytes = pattern(size, size);
        r.post([&] { return send_with(r, 1, bytes, 5, FI_COMPLETION | FI_REMOTE_CQ_DATA); });
        r.complete(bytes.data());
      } else {
        await_unexpected(r, 1);
        receive(r, size);
        fi_context2 context{};
        EXPECT_EQ(probe(r, context, {.ignore = ~0ULL}, FI_PEEK).err, FI_ENOMSG);
      }
      r.barrier();
    }
    EXPECT_EQ(r.stats().unexpected_bytes, 0U);
  });
}

void expect_describes(const Completion& got, size_t size) {
  EXPECT_EQ(got.err, 0) << got.text;
  EXPECT_EQ(got.len, size);
  EXPECT_EQ(got.tag, 5U);
  EXPECT_EQ(got.data, cq_data);
  EXPECT_EQ(got.source, 0U);
  EXPECT_EQ(got.flags & (FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA), FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
}

// The rule of fi_tagged(3), written the slow way. Messages are named by the order of their arrival.
class Model {
 public:
  void post(size_t receive, Wanted wanted) {
    const auto found = std::ranges::find_if(messages_, [&](const auto& m) { return fits(wanted, m.second); });
    if (found == messages_.end()) return receives_.push_back({receive, wanted});
    matches[receive] = found->first;
    messages_.erase(found);
  }
  void arrive(uint64_t message, Wanted sent) {
    const auto found = std::ranges::find_if(receives_, [&](const auto& r) { return fits(r.second, sent); });
    if (found == receives_.end()) return messages_.push_back({message, sent});
    matches[found->first] = message;
    receives_.erase(found);
  }
  [[nodiscard]] size_t waiting_messages() const { return messages_.size(); }

  std::map<size_t, uint64_t> matches;

 private:
  static bool fits(Wanted wanted, Wanted sent) {
    return (wanted.source == FI_ADDR_UNSPEC || wanted.source == sent.source) &&
           ((wanted.tag ^ sent.tag) & ~wanted.ignore) == 0;
  }
  std::list<std::pair<size_t, Wanted>> receives_;
  std::list<std::pair<uint64_t, Wanted>> messages_;
};

// One process drives all three endpoints, so that the order of arrival is known.
TEST(Matching, AgreesWithAModelOfTagsMasksAndSources) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& r) {
    std::array<Endpoint, 2> senders{Endpoint({}, r.home), Endpoint({}, r.home)};
    for (Endpoint& sender : senders) {
      sender.insert(r.names[0]);
      r.insert(sender.name());
    }
    auto random = seeded(2);
    const auto any_tag = [&] { return (random() % 4) | (random() % 2) << 63; };
    Model model;
    std::deque<Value<uint64_t>> rooms;
    const auto receive = [&](Wanted wanted) {
      model.post(rooms.size(), wanted);
      uint64_t* room = rooms.emplace_back(~0ULL).data();
      must(fi_trecv(r.ep, room, sizeof *room, nullptr, wanted.source, wanted.tag, wanted.ignore, room));
    };
    for (uint64_t step = 0; step < scaled(4000U, 600U); ++step) {
      const fi_addr_t source = 1 + random() % 2;
      if (random() % 4 < (step / 100 % 2 == 0 ? 1U : 3U)) {
        receive({random() % 2 == 0 ? FI_ADDR_UNSPEC : source, any_tag(), random() % 3 == 0 ? any_tag() : 0});
        continue;
      }
      const uint64_t tag = any_tag();
      model.arrive(step, {source, tag});
      Value<uint64_t> number(step);
      senders.at(source - 1).send(0, bytes_in(number), tag);
      r.poll_until([&] {
        return r.completions.size() + r.stats().unexpected_messages ==
               model.matches.size() + model.waiting_messages();
      });
    }
    while (model.waiting_messages() > 0) receive({.ignore = ~0ULL});
    r.complete_all(model.matches.size());
    for (size_t i = 0; i < rooms.size(); ++i) {
      ASSERT_EQ(rooms[i].get(), model.matches.contains(i) ? model.matches[i] : ~0ULL) << "receive " << i;
      if (model.matches.contains(i)) continue;
      must(fi_cancel(&r.ep->fid, rooms[i].data()));
      EXPECT_EQ(r.result(rooms[i].data()).err, FI_ECANCELED);
    }
  });
}

TEST(Matching, ADeepQueueOutOfOrderKeepsSizesCountersAndSelectiveCompletion) {
  run_ranks({.options = {.selective = true, .counters = FI_RECV}}, [](Rank& r) {
    constexpr uint64_t depth = 700;
    const auto size_of = [](uint64_t tag) { return tag < size_classes().size() ? size_classes()[tag] : 8; };
    std::vector<Bytes> buffers;
    for (uint64_t tag = 0; tag < depth; ++tag) {
      buffers.push_back(r.rank == 0 ? pattern(size_of(tag), tag) : Bytes(size_of(tag)));
      const iovec room{buffers[tag].data(), size_of(tag)};
      const fi_msg_tagged wanted{&room, nullptr, 1, 0, tag, 0, &r, 0};
      if (r.rank == 1) must(fi_trecvmsg(r.ep, &wanted, tag % 2 == 0 ? FI_COMPLETION : 0));
    }
    r.barrier();
    if (r.rank == 0) {
      for (uint64_t tag = depth; tag-- > 0;) {
        r.post([&] { return send_with(r, 1, buffers[tag], tag, FI_COMPLETION | FI_REMOTE_CQ_DATA); });
      }
      return r.complete_all(depth);
    }
    r.poll_until([&] { return fi_cntr_read(r.counter(FI_RECV)) == depth; });
    for (uint64_t count = 0; count < depth / 2; ++count) {
      const Completion got = r.complete(&r);
      EXPECT_EQ(got.tag % 2, 0U);
      EXPECT_EQ(got.len, size_of(got.tag));
      EXPECT_EQ(got.data, cq_data);
      EXPECT_EQ(got.source, 0U);
    }
    for (uint64_t tag = 0; tag < depth; ++tag) EXPECT_TRUE(holds(buffers[tag], tag)) << tag;
  });
}

TEST(Matching, TaggedAndUntaggedNeverMeet) {
  run_ranks([](Rank& r) {
    Bytes tagged = pattern(8, 1);
    Bytes untagged = pattern(8, 2);
    if (r.rank == 0) {
      r.hear(1);
      r.post([&] { return fi_inject(r.ep, untagged.data(), 8, 1); });
      return r.send(1, tagged, 0);
    }
    Bytes room(8);
    must(fi_trecv(r.ep, room.data(), 8, nullptr, FI_ADDR_UNSPEC, 0, ~0ULL, &room));
    r.tell(0);
    r.complete(&room);
    EXPECT_TRUE(same(room, tagged));
    must(fi_recv(r.ep, room.data(), 8, nullptr, FI_ADDR_UNSPEC, &room));
    r.complete(&room);
    EXPECT_TRUE(same(room, untagged));
  });
}

TEST(Matching, ADirectedUntaggedReceiveWaitsForItsSource) {
  run_ranks({.job = {.ranks = 3}}, [](Rank& r) {
    Value<int> value(r.rank);
    if (r.rank != 0) {
      r.hear(0);
      return r.post([&] { return fi_inject(r.ep, value.data(), sizeof(int), 0); });
    }
    must(fi_recv(r.ep, value.data(), sizeof(int), nullptr, 2, &value));
    r.tell(1);
    await_unexpected(r, 1);
    r.tell(2);
    EXPECT_EQ(r.complete(&value).source, 2U);
    EXPECT_EQ(value.get(), 2);
    must(fi_recv(r.ep, value.data(), sizeof(int), nullptr, FI_ADDR_UNSPEC, &value));
    EXPECT_EQ(r.complete(&value).source, 1U);
  });
}

TEST(Matching, TheSourceIsIgnoredWithoutDirectedReceive) {
  run_ranks({.options = {.caps = FI_TAGGED}}, [](Rank& r) {
    Bytes bytes = pattern(8, r.rank);
    r.send(r.other, bytes);
    r.receive(r.rank, bytes);
    EXPECT_TRUE(holds(bytes, r.other));
  });
}

TEST(Peek, DescribesAMessageAndLeavesIt) {
  with_waiting_message([](Rank& r, size_t size) {
    fi_context2 context{};
    EXPECT_EQ(probe(r, context, {.tag = 6}, FI_PEEK).err, FI_ENOMSG);
    EXPECT_EQ(probe(r, context, {.source = 1, .tag = 5}, FI_PEEK).err, FI_ENOMSG);
    expect_describes(probe(r, context, {.source = 0, .tag = 5}, FI_PEEK), size);
    expect_describes(probe(r, context, {.tag = 4, .ignore = 1}, FI_PEEK), size);
    Bytes room(size);
    expect_describes(r.receive(0, room, 5), size);
    EXPECT_TRUE(holds(room, size));
  });
}

TEST(Peek, AClaimedMessageIsFoundByItsContextAlone) {
  with_waiting_message([](Rank& r, size_t size) {
    fi_context2 claim{};
    fi_context2 other{};
    expect_describes(probe(r, claim, {.tag = 5}, FI_PEEK | FI_CLAIM), size);
    EXPECT_EQ(probe(r, other, {.tag = 5}, FI_PEEK).err, FI_ENOMSG);
    Bytes room(size);
    expect_describes(probe(r, claim, {.source = 1, .tag = 99}, FI_CLAIM, room), size);
    EXPECT_TRUE(holds(room, size));
  });
}

TEST(Peek, DiscardDropsAMessageAndReleasesItsSender) {
  with_waiting_message([](Rank& r, size_t) {
    fi_context2 context{};
    EXPECT_EQ(probe(r, context, {.tag = 5}, FI_PEEK | FI_DISCARD).err, 0);
  });
  with_waiting_message([](Rank& r, size_t) {
    fi_context2 context{};
    EXPECT_EQ(probe(r, context, {.tag = 5}, FI_PEEK | FI_CLAIM).err, 0);
    EXPECT_EQ(probe(r, context, {}, FI_CLAIM | FI_DISCARD).err, 0);
  });
}

TEST(Peek, AClaimIntoTooLittleRoomTruncates) {
  with_waiting_message([](Rank& r, size_t size) {
    fi_context2 context{};
    Bytes room(size / 2);
    EXPECT_EQ(probe(r, context, {.tag = 5}, FI_PEEK | FI_CLAIM).err, 0);
    EXPECT_EQ(probe(r, context, {}, FI_CLAIM, room).err, size == 0 ? 0 : FI_ETRUNC);
    EXPECT_TRUE(holds(room, size));
  });
}

TEST(Peek, AloneDrivesProgressAndAClaimOfNothingIsRefused) {
  run_ranks([](Rank& r) {
    Bytes bytes(8);
    fi_context2 context{};
    const fi_msg_tagged claim{.addr = FI_ADDR_UNSPEC, .context = &context};
    EXPECT_EQ(fi_trecvmsg(r.ep, &claim, FI_CLAIM | FI_COMPLETION), -FI_EINVAL);
    if (r.rank == 0) return r.send(1, bytes);
    while (probe(r, context, {}, FI_PEEK).err == FI_ENOMSG) relax();
    r.receive(0, bytes);
  });
}

TEST(Cancel, TakesOneReceiveOutOfTheQueue) {
  run_ranks([](Rank& r) {
    Array<uint64_t> rooms(4);
    for (size_t i = 0; i < 3; ++i) r.start_receive(r.other, bytes_in(rooms[i]));
    must(fi_recv(r.ep, &rooms[3], 8, nullptr, FI_ADDR_UNSPEC, &rooms[3]));
    for (uint64_t* room : {&rooms[1], &rooms[3]}) {
      must(fi_cancel(&r.ep->fid, room));
      const Completion cancelled = r.result(room);
      EXPECT_EQ(cancelled.err, FI_ECANCELED);
      EXPECT_NE(cancelled.flags & FI_RECV, 0U);
    }
    r.barrier();
    for (uint64_t& value : Array<uint64_t>{1, 2}) r.send(r.other, bytes_in(value));
    r.complete_all(2);
    EXPECT_EQ(rooms.on_host(), (std::vector<uint64_t>{1, 0, 2, 0}));
    // Cancelling what is over, or never was, writes no entry.
    for (uint64_t& room : rooms) std::ignore = fi_cancel(&r.ep->fid, &room);
    std::ignore = fi_cancel(&r.ep->fid, nullptr);
  });
}

TEST(Cancel, RacingAMessageGivesOneResultAndLosesNothing) {
  run_ranks([](Rank& r) {
    for (size_t round = 0; round < scaled(200U, 24U); ++round) {
      const size_t size = size_classes()[round % size_classes().size()] + 1;
      if (r.rank == 0) {
        r.send(1, pattern(size, round));
        continue;
      }
      Bytes room(size);
      for (int error = FI_ECANCELED; error != 0; relax()) {
        ASSERT_EQ(error, FI_ECANCELED);
        ASSERT_TRUE(all_zero(std::span(room).first(1)));
        r.start_receive(0, room);
        r.poll();
        std::ignore = fi_cancel(&r.ep->fid, room.data());
        error = r.result(room.data()).err;
      }
      ASSERT_TRUE(holds(room, round));
    }
  });
}

void truncate(Rank& r, size_t size, size_t room, bool unexpected) {
  SCOPED_TRACE(testing::Message() << size << " bytes into " << room << ", unexpected " << unexpected);
  Bytes bytes = r.rank == 0 ? pattern(size, size) : Bytes(size);
  const auto kept = std::span(bytes).first(room);
  if (r.rank == 1 && !unexpected) r.start_receive(0, kept, 5);
  r.barrier();
  if (r.rank == 0) {
    r.post([&] { return send_with(r, 1, bytes, 5, FI_COMPLETION | FI_REMOTE_CQ_DATA); });
    r.complete(bytes.data());
    return;
  }
  if (unexpected) {
    await_unexpected(r, 1);
    r.start_receive(0, kept, 5);
  }
  const Completion got = r.result(bytes.data());
  EXPECT_EQ(got.err, FI_ETRUNC);
  EXPECT_EQ(got.len, room);
  EXPECT_EQ(got.olen, size - room);
  EXPECT_EQ(got.tag, 5U);
  EXPECT_EQ(got.data, cq_data);
  EXPECT_TRUE(holds(kept, size));
  EXPECT_TRUE(all_zero(std::span(bytes).subspan(room)));
}

TEST(Truncation, KeepsWhatFitsAndSaysWhatWasDropped) {
  run_ranks([](Rank& r) {
    for (const size_t size : size_classes()) {
      for (const size_t room : {size_t{0}, size_t{7}, size / 2, size - 1}) {
        if (room >= size) continue;
        truncate(r, size, room, false);
        truncate(r, size, room, true);
      }
    }
    expect_messages_flow(r, r.other);
  });
}

void post_multi_receive(Rank& r, Bytes& buffer, size_t minimum, uint64_t flags = FI_COMPLETION) {
  must(fi_setopt(&r.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
  const iovec room{buffer.data(), buffer.size()};
  const fi_msg message{&room, nullptr, 1, FI_ADDR_UNSPEC, &buffer, 0};
  must(fi_recvmsg(r.ep, &message, FI_MULTI_RECV | flags));
}

// Each message carries its number as CQ data. A released buffer is wiped, so a late message in it would show.
void drain_multi_receive(Rank& r, const std::vector<size_t>& sizes) {
  std::array<Bytes, 2> buffers{Bytes(mib), Bytes(mib)};
  for (Bytes& buffer : buffers) post_multi_receive(r, buffer, rendezvous_bytes);
  std::vector<bool> seen(sizes.size());
  size_t releases = 0;
  while (std::ranges::count(seen, false) > 0 || !r.completions.empty()) {
    const Completion got = r.next();
    ASSERT_EQ(got.err, 0) << got.text;
    Bytes& buffer = *static_cast<Bytes*>(got.op_context);
    if ((got.flags & FI_RECV) != 0) {
      const auto* start = static_cast<const uint8_t*>(got.buf);
      ASSERT_TRUE(start >= buffer.data() && start + got.len <= buffer.data() + buffer.size());
      ASSERT_EQ(got.len, sizes.at(got.data));
      ASSERT_TRUE(holds({start, got.len}, got.data)) << "message " << got.data;
      ASSERT_FALSE(seen[got.data]);
      seen[got.data] = true;
    }
    if ((got.flags & FI_MULTI_RECV) != 0) {
      ++releases;
      wipe(buffer);
      post_multi_receive(r, buffer, rendezvous_bytes);
    }
    r.poll();
  }
  EXPECT_GE(releases, 2U);
  for (Bytes& buffer : buffers) {
    must(fi_cancel(&r.ep->fid, &buffer));
    EXPECT_EQ(r.result(&buffer).err, FI_ECANCELED);
  }
}

TEST(MultiReceive, PacksMessagesOfEverySizeAndReleasesLast) {
  run_ranks([](Rank& r) {
    auto random = seeded(3);
    std::vector<size_t> sizes(scaled(400, 80));
    for (size_t& size : sizes) size = size_classes()[random() % size_classes().size()];
    if (r.rank == 1) {
      await_unexpected(r, 10);
      return drain_multi_receive(r, sizes);
    }
    std::deque<Bytes> out;
    for (size_t i = 0; i < sizes.size(); ++i) {
      const Bytes& bytes = out.emplace_back(pattern(sizes[i], i));
      r.post([&] { return fi_senddata(r.ep, bytes.data(), bytes.size(), nullptr, i, 1, nullptr); });
    }
    r.complete_all(sizes.size());
  });
}

TEST(MultiReceive, TheReleaseIsReportedUnderSelectiveCompletion) {
  run_ranks({.options = {.selective = true}}, [](Rank& r) {
    Bytes buffer(256);
    const Bytes bytes = pattern(64, 1);
    post_multi_receive(r, buffer, 64, 0);
    for (int i = 0; i < 4; ++i) r.post([&] { return fi_inject(r.ep, bytes.data(), bytes.size(), r.other); });
    EXPECT_NE(r.complete(&buffer).flags & FI_MULTI_RECV, 0U);
    EXPECT_TRUE(holds(std::span(buffer).last(64), 1));
  });
}

}  // namespace
}  // namespace pinion::test
