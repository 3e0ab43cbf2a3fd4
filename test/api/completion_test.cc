// Which completions are written, when and in what format; and counters.
#include "api/transfers.h"

namespace pinion::test {
namespace {

constexpr uint64_t all_counters = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

// Reading a counter must drive progress by itself.
void await_count(Rank& r, uint64_t event, uint64_t count, Where where = {}) {
  while (fi_cntr_read(r.counter(event)) < count) relax(where);
}

TEST(Completions, ACancelOrAMissedPeekIsReadIntoAnUninitialisedEntry) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& r) {
    const auto expect_error = [&r](int error, const char* text) {
      fi_cq_err_entry entry{};
      std::memset(&entry, 0x5a, sizeof entry);
      ASSERT_EQ(fi_cq_readerr(r.cq, &entry, 0), 1);
      EXPECT_EQ(entry.err, error);
      EXPECT_EQ(entry.err_data_size, 0U);
      EXPECT_STREQ(fi_cq_strerror(r.cq, entry.prov_errno, entry.err_data, nullptr, 0), text);
    };
    Bytes bytes(8);
    r.start_receive(0, bytes);
    must(fi_cancel(&r.ep->fid, bytes.data()));
    expect_error(FI_ECANCELED, "the operation was cancelled");
    const fi_msg_tagged peek{.addr = FI_ADDR_UNSPEC, .context = &r};
    must(fi_trecvmsg(r.ep, &peek, FI_PEEK | FI_COMPLETION));
    expect_error(FI_ENOMSG, "no such message has arrived");
  });
}

TEST(Completions, FillExactlyTheEntryOfEachFormat) {
  const std::map<fi_cq_format, size_t> formats{{FI_CQ_FORMAT_CONTEXT, sizeof(fi_cq_entry)},
                                               {FI_CQ_FORMAT_MSG, sizeof(fi_cq_msg_entry)},
                                               {FI_CQ_FORMAT_DATA, sizeof(fi_cq_data_entry)},
                                               {FI_CQ_FORMAT_TAGGED, sizeof(fi_cq_tagged_entry)}};
  RankJob setup{.job = {.ranks = 5}};
  for (const auto& format : formats) setup.rank_options[format.first].format = format.first;
  run_ranks(setup, [&](Rank& r) {
    Bytes bytes(24);
    if (r.rank == 0) {
      for (int i = 0; i < 8; ++i)
        r.post([&] { return fi_tinjectdata(r.ep, bytes.data(), 20, cq_data, i % 4 + 1, 7); });
      return;
    }
    const auto format = static_cast<fi_cq_format>(r.rank);
    const size_t entry_bytes = formats.at(format);
    await_unexpected(r, 2);
    for (int i = 0; i < 2; ++i) r.start_receive(0, bytes, 7);
    std::vector<uint8_t> entries(3 * sizeof(fi_cq_tagged_entry));
    ASSERT_EQ(fi_cq_read(r.cq, entries.data(), 3), 2);
    EXPECT_TRUE(all_zero(std::span(entries).subspan(2 * entry_bytes)));
    fi_cq_tagged_entry second{};
    std::memcpy(&second, &entries[entry_bytes], entry_bytes);
    EXPECT_EQ(second.op_context, bytes.data());
    EXPECT_EQ(second.len, format >= FI_CQ_FORMAT_MSG ? 20U : 0U);
    EXPECT_EQ(second.data, format >= FI_CQ_FORMAT_DATA ? cq_data : 0U);
    EXPECT_EQ(second.tag, format >= FI_CQ_FORMAT_TAGGED ? 7U : 0U);
    EXPECT_EQ(fi_cq_read(r.cq, entries.data(), 1), -FI_EAGAIN);
  });
}

TEST(Completions, SelectiveHidesSuccessesButNeverErrors) {
  run_ranks({.options = {.selective = true, .counters = FI_SEND | FI_RECV}}, [](Rank& r) {
    uint64_t count = 0;
    for (const size_t size : size_classes()) {
      Bytes out = pattern(size + 1, r.rank);
      Bytes in(size + 1);
      r.start_receive(r.other, in);
      r.start_send(r.other, out);
      await_count(r, FI_SEND, ++count);
      await_count(r, FI_RECV, count);
      EXPECT_TRUE(holds(in, r.other));
    }
    r.poll();
    EXPECT_TRUE(r.completions.empty());
    Bytes out(100);
    Bytes small(10);
    r.start_receive(r.other, small);
    r.post([&] { return send_with(r, r.other, out, 0, FI_COMPLETION); });
    r.complete(out.data());
    EXPECT_EQ(r.result(small.data()).err, FI_ETRUNC);
    EXPECT_EQ(fi_cntr_readerr(r.counter(FI_RECV)), 1U);
    EXPECT_EQ(fi_cntr_read(r.counter(FI_RECV)), count);
  });
}

TEST(Completions, SelectiveFollowsTheDefaultFlagsExceptForInject) {
  const auto by_default = [](fi_info& hints) {
    hints.tx_attr->op_flags = hints.rx_attr->op_flags = FI_COMPLETION;
  };
  run_ranks({.options = {.hints = by_default, .selective = true}}, [](Rank& r) {
    expect_messages_flow(r, r.other);
    Bytes bytes(8);
    Bytes out(8);
    r.post([&] { return fi_tinject(r.ep, out.data(), out.size(), r.other, 0); });
    r.post([&] { return send_with(r, r.other, out, 0, 0); });
    r.receive(r.other, bytes);
    r.receive(r.other, bytes);
    r.settle();
    EXPECT_TRUE(r.completions.empty());
  });
}

TEST(Completions, EveryLevelCompletesOnceInEverySize) {
  run_ranks([](Rank& r) {
    for (const uint64_t level :
         {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE}) {
      for (const size_t size : size_classes()) {
        Bytes out = pattern(size + 1, level);
        Bytes in(size + 1);
        r.start_receive(r.other, in);
        r.post([&] { return send_with(r, r.other, out, 0, FI_COMPLETION | level); });
        r.complete(out.data());
        fill(out, 0);
        r.complete(in.data());
        EXPECT_TRUE(holds(in, level)) << size;
      }
    }
  });
}

TEST(Completions, DeliveryCompleteWaitsForTheReceiver) {
  run_ranks({.job = without_helper()}, [](Rank& r) {
    r.connect_all();
    Bytes bytes = pattern(64, r.rank);
    if (r.rank == 1) {
      r.start_receive(0, bytes);
      r.tell(0);
      r.hear(0, Progress::no);
      r.complete(bytes.data());
      return;
    }
    r.hear(1);
    r.post([&] { return send_with(r, 1, bytes, 0, FI_COMPLETION | FI_DELIVERY_COMPLETE); });
    r.poll_for(quiet_time());
    EXPECT_TRUE(r.completions.empty());
    r.tell(1);
    r.complete(bytes.data());
  });
}

// MPICH asks for it on every send, and expects a small one to finish without a receive.
TEST(Completions, DeliveryCompleteNeedsNoMatchForASmallMessage) {
  run_ranks([](Rank& r) {
    Bytes bytes(64);
    r.post([&] { return send_with(r, r.other, bytes, 0, FI_COMPLETION | FI_DELIVERY_COMPLETE); });
    r.complete(bytes.data());
    r.barrier();
    r.receive(r.other, bytes);
  });
}

TEST(Completions, MatchCompleteWaitsForTheReceive) {
  run_ranks([](Rank& r) {
    std::vector<Bytes> messages;
    for (const size_t size : size_classes()) messages.push_back(pattern(size + 1, r.rank));
    if (r.rank == 0) {
      for (size_t i = 0; i < messages.size(); ++i) {
        r.post([&] { return send_with(r, 1, messages[i], i, FI_COMPLETION | FI_MATCH_COMPLETE); });
      }
    } else {
      await_unexpected(r, messages.size());
    }
    r.barrier();
    r.poll_for(quiet_time());
    for (size_t i = messages.size(); i-- > 0;) {
      EXPECT_TRUE(r.completions.empty());
      r.barrier();
      r.rank == 0 ? r.complete(messages[i].data()) : r.receive(0, messages[i], i);
      EXPECT_TRUE(holds(messages[i], 0));
    }
  });
}

TEST(Completions, ASenderOutsideTheAddressVectorIsHeardAndLaterNamed) {
  run_ranks([](Rank& r) {
    Bytes bytes(8);
    if (r.rank == 0) {
      Endpoint stranger({}, r.home);
      const fi_addr_t peer = stranger.insert(r.names[1]);
      for (int i = 0; i < 2; ++i) stranger.send(peer, bytes);
      r.tell(1, stranger.name());
      stranger.receive(peer, bytes);
      return;
    }
    const Name name = r.hear<Name>(0);
    await_unexpected(r, 2);
    EXPECT_EQ(r.receive(FI_ADDR_UNSPEC, bytes).source, FI_ADDR_NOTAVAIL);
    const fi_addr_t stranger = r.insert(name);
    EXPECT_EQ(r.receive(stranger, bytes).source, stranger);
    r.send(stranger, bytes);
    EXPECT_EQ(r.link_stats().connections, 1U);
  });
}

TEST(Counters, CountEachOperationOnceAndNothingInternal) {
  run_ranks({.options = {.counters = all_counters}}, [](Rank& r) {
    Bytes window(rendezvous_bytes + 1);
    const Region region(r.domain, window);
    const Target target = r.exchange(region.target)[r.other];
    const Value<uint64_t> one(1);
    Value<uint64_t> fetched;
    for (const size_t size : size_classes()) {
      Bytes out(size + 1);
      Bytes in(size + 1);
      r.start_receive(r.other, in);
      r.send(r.other, out);
      r.complete(in.data());
      EXPECT_EQ(r.write(r.other, out, target), 0);
      EXPECT_EQ(r.read(r.other, in, target), 0);
    }
    r.post([&] { return fi_tinject(r.ep, one.data(), 8, r.other, 0); });
    r.receive(r.other, bytes_in(fetched));
    r.post([&] { return fi_inject_write(r.ep, one.data(), 8, r.other, target.address, target.key); });
    r.post([&] {
      return fi_inject_atomic(r.ep, one.data(), 1, r.other, target.address, target.key, FI_UINT64, FI_SUM);
    });
    r.post([&] {
      return fi_fetch_atomic(r.ep, one.data(), 1, nullptr, fetched.data(), nullptr, r.other, target.address,
                             target.key, FI_UINT64, FI_SUM, &fetched);
    });
    r.complete(&fetched);
    const uint64_t sizes = size_classes().size();
    const std::map<uint64_t, uint64_t> expected{{FI_SEND, sizes + 1},         {FI_RECV, sizes + 1},
                                                {FI_WRITE, sizes + 2},        {FI_READ, sizes + 1},
                                                {FI_REMOTE_WRITE, sizes + 2}, {FI_REMOTE_READ, sizes + 1}};
    for (const auto& [event, count] : expected) await_count(r, event, count);
    r.barrier();
    r.poll_for(quiet_time());
    for (const auto& [event, count] : expected) {
      EXPECT_EQ(fi_cntr_read(r.counter(event)), count) << "event " << std::hex << event;
      EXPECT_EQ(fi_cntr_readerr(r.counter(event)), 0U);
    }
  });
}

// MPICH's flush relies on this.
TEST(Counters, AnInjectedWriteCountsOnlyOnceItIsVisible) {
  run_ranks({.options = {.counters = FI_WRITE}}, [](Rank& r) {
    Value<uint64_t> word;
    const Region region(r.domain, bytes_in(word));
    const Target target = r.exchange(region.target)[1];
    r.connect_all();
    for (uint64_t round = 1; round <= scaled(200U, 30U); ++round) {
      if (r.rank == 0) {
        const Value<uint64_t> out(round);
        r.post(
            [&] { return fi_inject_write(r.ep, out.data(), sizeof round, 1, target.address, target.key); });
        await_count(r, FI_WRITE, round);
        r.tell(1);
        r.hear(1);
      } else {
        while (!r.has_news(0)) r.poll();
        r.hear(0, Progress::no);
        ASSERT_EQ(word.get(), round);
        r.tell(0);
      }
    }
  });
}

TEST(Counters, ARemoteWriteCountsOnceItsDataIsThere) {
  run_ranks({.options = {.counters = FI_REMOTE_WRITE}}, [](Rank& r) {
    Bytes window(rendezvous_bytes + 1);
    const Region region(r.domain, window);
    const Target target = r.exchange(region.target)[1];
    uint64_t count = 0;
    for (const size_t size : size_classes()) {
      if (r.rank == 0) {
        EXPECT_EQ(r.write(1, pattern(size + 1, size), target), 0);
      } else {
        await_count(r, FI_REMOTE_WRITE, ++count);
        EXPECT_TRUE(holds(std::span(window).first(size + 1), size));
      }
      r.barrier();
    }
  });
}

TEST(Counters, AFailureCountsAsAnErrorAndEndsAWait) {
  run_ranks({.job = {.may_warn = {"key"}}, .options = {.counters = FI_WRITE}}, [](Rank& r) {
    Bytes bytes(64);
    const Region region(r.domain, bytes, FI_REMOTE_READ);
    const Target target = r.exchange(region.target)[1];
    if (r.rank == 0) {
      fid_cntr* writes = r.counter(FI_WRITE);
      EXPECT_EQ(fi_cntr_wait(writes, 0, 0), 0);
      EXPECT_EQ(fi_cntr_wait(writes, 1, 0), -FI_ETIMEDOUT);
      r.start_write(1, bytes, target);
      EXPECT_EQ(fi_cntr_wait(writes, 1, 20'000), -FI_EAVAIL);
      EXPECT_EQ(fi_cntr_readerr(writes), 1U);
      EXPECT_EQ(fi_cntr_read(writes), 0U);
      EXPECT_EQ(r.result(bytes.data()).err, FI_EACCES);
    }
    r.barrier();
  });
}

}  // namespace
}  // namespace pinion::test
