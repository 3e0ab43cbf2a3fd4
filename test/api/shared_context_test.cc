// Shared transmit and receive contexts. Rank 0 has them.
#include "api/connections.h"
#include "api/objects.h"

namespace pinion::test {
namespace {

Owned<fid_ep> open_receive_context(const Domain& home) {
  fid_ep* context = nullptr;
  must(fi_srx_context(home.domain.get(), home.info->rx_attr, &context, nullptr));
  return Owned<fid_ep>(context);
}

Owned<fid_stx> open_transmit_context(const Domain& home) {
  fid_stx* context = nullptr;
  must(fi_stx_context(home.domain.get(), nullptr, &context, nullptr));
  return Owned<fid_stx>(context);
}

// An RDM endpoint with a queue of its own.
struct Sharer : Connection {
  Sharer(const Domain& home, fid_av* av, fid& context, uint64_t caps, uint64_t queue_flags = 0) {
    const Owned<fi_info> info(fi_dupinfo(home.info.get()));
    info->caps = caps;
    (context.fclass == FI_CLASS_STX_CTX ? info->ep_attr->tx_ctx_cnt : info->ep_attr->rx_ctx_cnt) =
        FI_SHARED_CONTEXT;
    cq = opened(fi_cq_open, home.domain, {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC});
    ep = opened(fi_endpoint, home.domain, *info);
    must(fi_ep_bind(ep.get(), &cq->fid, FI_TRANSMIT | FI_RECV | queue_flags));
    must(fi_ep_bind(ep.get(), &av->fid, 0));
    must(fi_ep_bind(ep.get(), &context, 0));
  }

  [[nodiscard]] bool is_quiet() const {
    fi_cq_tagged_entry entry{};
    return fi_cq_read(cq.get(), &entry, 1) == -FI_EAGAIN;
  }
};

// Rank 0 has two endpoints on one receive context, and the others know them as `at`.
struct Receivers {
  explicit Receivers(Rank& r, uint64_t second_flags = 0) {
    std::array<Name, 2> names{};
    if (r.rank == 0) {
      context = open_receive_context(*r.home);
      for (size_t i = 0; i < names.size(); ++i) {
        const Sharer& added =
            sharers.emplace_back(*r.home, r.av, context->fid, FI_MSG | FI_TAGGED, i == 1 ? second_flags : 0);
        must(fi_enable(added.ep.get()));
        names.at(i) = name_of(&added.ep->fid);
      }
    }
    names = r.exchange(names)[0];
    if (r.rank != 0) at = {r.insert(names[0]), r.insert(names[1])};
  }

  void post(std::span<uint8_t> into, fi_addr_t from, uint64_t tag) const {
    must(fi_trecv(context.get(), into.data(), into.size(), nullptr, from, tag, 0, into.data()));
  }
  void await_message(size_t sharer, uint64_t tag) const {
    const fi_msg_tagged peek{.addr = FI_ADDR_UNSPEC, .tag = tag};
    for (;; relax()) {
      must(fi_trecvmsg(context.get(), &peek, FI_PEEK | FI_COMPLETION));
      if (errors_queued(sharers.front().cq.get()).empty()) break;
    }
    EXPECT_EQ(sharers.at(sharer).complete().tag, tag);
  }

  Owned<fid_ep> context;
  std::vector<Sharer> sharers;
  std::array<fi_addr_t, 2> at{};
};

TEST(SharedContexts, AreOffered) {
  alone([] {
    const Domain home({.hints = [](fi_info& hints) {
      hints.ep_attr->tx_ctx_cnt = hints.ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    }});
    EXPECT_EQ(home.info->ep_attr->tx_ctx_cnt, FI_SHARED_CONTEXT);
    EXPECT_EQ(home.info->ep_attr->rx_ctx_cnt, FI_SHARED_CONTEXT);
    EXPECT_GT(home.info->domain_attr->max_ep_stx_ctx, 1U);
    EXPECT_GT(home.info->domain_attr->max_ep_srx_ctx, 1U);
  });
}

TEST(SharedContexts, AReceiveCompletesOnTheEndpointThatGotItsMessage) {
  run_ranks([](Rank& r) {
    const Receivers shared(r);
    uint64_t tag = 0;
    for (const size_t length : {size_t{8}, 12 * kib, 300 * kib}) {
      for (const bool early : {false, true}) {
        const size_t sharer = ++tag % 4 / 2;
        Bytes bytes = r.rank == 0 ? Bytes(length) : pattern(length, tag);
        if (r.rank == 0 && early) shared.post(bytes, FI_ADDR_UNSPEC, tag);
        Process::barrier();
        if (r.rank == 1) {
          r.send(shared.at.at(sharer), bytes, tag);
          continue;
        }
        if (!early) {
          shared.await_message(sharer, tag);
          shared.post(bytes, FI_ADDR_UNSPEC, tag);
        }
        EXPECT_EQ(shared.sharers[sharer].complete().op_context, bytes.data());
        EXPECT_TRUE(holds(bytes, tag));
        EXPECT_TRUE(shared.sharers[1 - sharer].is_quiet());
      }
    }
    Process::barrier();
  });
}

TEST(SharedContexts, AReceiveMayNameItsSourceAndFailsWhenThatDies) {
  run_ranks({.job = {.ranks = 3, .may_warn = {"peer"}}, .traffic = false}, [](Rank& r) {
    const Receivers shared(r);
    Bytes bytes = pattern(8, r.rank);
    if (r.rank != 0) {
      Process::hear(0);
      r.send(shared.at[1], bytes);
      if (r.rank == 1) Process::await_death(Progress::yes);
      return Process::barrier();
    }
    shared.post(bytes, 2, 0);
    Process::tell(1);
    shared.await_message(1, 0);
    Process::tell(2);
    fi_cq_tagged_entry entry{};
    fi_addr_t source = 0;
    ASSERT_EQ(fi_cq_sreadfrom(shared.sharers[1].cq.get(), &entry, 1, &source, nullptr, 50000), 1);
    EXPECT_EQ(source, 2U);
    EXPECT_TRUE(holds(bytes, 2));
    shared.post(bytes, 1, 0);
    shared.sharers[1].complete();
    EXPECT_TRUE(holds(bytes, 1));

    shared.post(bytes, 1, 0);
    Process::kill(1);
    while (shared.sharers[1].is_quiet() && shared.sharers[0].is_quiet()) relax();
    EXPECT_EQ(errors_queued(shared.sharers[0].cq.get()), std::vector{FI_ECONNRESET});
    Process::barrier();
  });
}

TEST(SharedContexts, OneMultiReceiveBufferServesAllAndEachQueueKeepsItsSelectivity) {
  run_ranks([](Rank& r) {
    const Receivers shared(r, FI_SELECTIVE_COMPLETION);
    Bytes bytes = pattern(100, 1);
    if (r.rank == 1) {
      for (const fi_addr_t to : {shared.at[1], shared.at[0]}) {
        Process::hear(0);
        r.post([&] { return fi_inject(r.ep, bytes.data(), bytes.size(), to); });
      }
      return Process::barrier();
    }
    Bytes buffer(220);
    const iovec piece{buffer.data(), buffer.size()};
    const fi_msg message{.msg_iov = &piece, .iov_count = 1, .addr = FI_ADDR_UNSPEC};
    must(fi_recvmsg(shared.context.get(), &message, FI_MULTI_RECV));
    Process::tell(1);
    for (fi_pinion_endpoint_stats stats{}; stats.received_messages == 0; relax()) {
      ASSERT_TRUE(shared.sharers[1].is_quiet());
      must(r.home->ops->endpoint_stats(shared.sharers[1].ep.get(), &stats, sizeof stats));
    }
    Process::tell(1);
    const fi_cq_tagged_entry last = shared.sharers[0].complete();
    EXPECT_EQ(last.buf, &buffer[100]);
    EXPECT_NE(last.flags & FI_MULTI_RECV, 0U);
    EXPECT_TRUE(holds(std::span(buffer).first(100), 1));
    EXPECT_TRUE(shared.sharers[1].is_quiet());
    Process::barrier();
  });
}

TEST(SharedContexts, AClosingEndpointTakesItsMessagesAlongAndLeavesTheReceives) {
  run_ranks([](Rank& r) {
    Receivers shared(r);
    Bytes bytes = pattern(8, 1);
    if (r.rank == 1) {
      r.send(shared.at[1], bytes, 1);
      Process::hear(0);
      r.send(shared.at[0], bytes, 2);
      return Process::barrier();
    }
    Bytes unused(8);
    shared.post(bytes, FI_ADDR_UNSPEC, 2);
    shared.await_message(1, 1);
    EXPECT_EQ(fi_recv(shared.sharers[0].ep.get(), bytes.data(), 8, nullptr, 0, nullptr), -FI_EOPNOTSUPP);
    EXPECT_EQ(fi_close(&shared.context->fid), -FI_EBUSY);
    shared.sharers.pop_back();
    shared.post(unused, FI_ADDR_UNSPEC, 1);
    Process::tell(1);
    EXPECT_EQ(shared.sharers[0].complete().tag, 2U);
    must(fi_cancel(&shared.context->fid, unused.data()));
    EXPECT_EQ(errors_queued(shared.sharers[0].cq.get()), std::vector{FI_ECANCELED});
    Process::barrier();
  });
}

TEST(SharedContexts, TheEndpointsOfAReceiveContextNeedOneAddressVector) {
  with_domain([](Domain& home) {
    const auto context = open_receive_context(home);
    const std::array vectors{opened(fi_av_open, home.domain), opened(fi_av_open, home.domain)};
    Sharer first(home, vectors[0].get(), context->fid, FI_MSG);
    const Sharer second(home, vectors[1].get(), context->fid, FI_MSG);
    must(fi_enable(first.ep.get()));
    EXPECT_EQ(fi_enable(second.ep.get()), -FI_EINVAL);
    first.ep.reset();
    EXPECT_EQ(fi_enable(second.ep.get()), 0);
  });
}

TEST(SharedContexts, ConnectionsFeedOneReceiveContextWhichOutlastsEachOfThem) {
  run_processes({}, [](Process& process) {
    Side side(process);
    const auto context = open_receive_context(side.home);
    Array<char> letters(2);
    if (process.rank == 0) {
      side.prepare = [&](fid_ep* ep) { must(fi_ep_bind(ep, &context->fid, 0)); };
      for (char& letter : letters) must(fi_recv(context.get(), &letter, 1, nullptr, 0, &letter));
    }
    Connection first = side.connect();
    Connection second = side.connect();
    if (process.rank == 1) {
      second.send("a");
      second.ep.reset();
      Process::hear(0);
      first.send("b");
    } else {
      EXPECT_EQ(second.complete().op_context, letters.data());
      EXPECT_EQ(side.expect(FI_SHUTDOWN).subject, &second.ep->fid);
      second.ep.reset();
      Process::tell(1);
      EXPECT_EQ(first.complete().op_context, &letters[1]);
      EXPECT_EQ(letters.on_host(), (std::vector{'a', 'b'}));
    }
    Process::barrier();
  });
}

// As MPICH does with an endpoint for each window.
TEST(SharedContexts, EndpointsThatOnlyTransmitShareConnectionsAndKeepTheirOwnCounters) {
  run_ranks({.traffic = false}, [](Rank& r) {
    Array<uint64_t> words(8);
    const Region region(r.domain, words.data(), 8 * words.size());
    const Target target = r.exchange(region.target)[1];
    if (r.rank == 1) {
      Process::barrier();
      EXPECT_EQ(words.on_host(), (std::vector<uint64_t>{1, 2, 3, 4, 5, 6, 7, 8}));
      EXPECT_EQ(r.link_stats().connections, 1U);
      return;
    }
    const auto context = open_transmit_context(*r.home);
    std::optional<uint64_t> pinned;
    for (uint64_t value = 1; value <= words.size();) {
      const std::array counters{opened(fi_cntr_open, r.home->domain), opened(fi_cntr_open, r.home->domain)};
      std::vector<Sharer> windows;
      for (const auto& counter : counters) {
        fid_ep* ep = windows.emplace_back(*r.home, r.av, context->fid, FI_RMA | FI_WRITE).ep.get();
        must(fi_ep_bind(ep, &counter->fid, FI_WRITE));
        must(fi_enable(ep));
      }
      for (const Sharer& window : windows) {
        const Value<uint64_t> out(value);
        must(fi_write(window.ep.get(), out.data(), 8, nullptr, 1, target.address + 8 * (value - 1),
                      target.key, &value));
        window.complete();
        ++value;
      }
      for (const auto& counter : counters) EXPECT_EQ(fi_cntr_read(counter.get()), 1U);
      if (!pinned) pinned = r.home->cache_stats().pinned_bytes;
      EXPECT_EQ(r.home->cache_stats().pinned_bytes, *pinned);
    }
    Process::barrier();
  });
}

TEST(SharedContexts, ClosingATransmitterDropsItsSendsAndNotThoseOfAnother) {
  run_ranks({.traffic = false}, [](Rank& r) {
    Bytes dropped = pattern(300 * kib, 1);
    Bytes kept = pattern(300 * kib, 2);
    if (r.rank == 1) {
      wipe(dropped), wipe(kept);
      Process::hear(0);
      r.receive(FI_ADDR_UNSPEC, kept, 2);
      EXPECT_TRUE(holds(kept, 2));
      r.start_receive(FI_ADDR_UNSPEC, dropped, 1);
      must(fi_cancel(&r.ep->fid, dropped.data()));
      EXPECT_NE(r.result(dropped.data()).err, 0);
      return Process::barrier();
    }
    const auto context = open_transmit_context(*r.home);
    Sharer closing(*r.home, r.av, context->fid, FI_TAGGED | FI_SEND);
    const Sharer staying(*r.home, r.av, context->fid, FI_TAGGED | FI_SEND);
    must(fi_enable(closing.ep.get()));
    must(fi_enable(staying.ep.get()));
    must(fi_tsend(closing.ep.get(), dropped.data(), dropped.size(), nullptr, 1, 1, nullptr));
    must(fi_tsend(staying.ep.get(), kept.data(), kept.size(), nullptr, 1, 2, nullptr));
    must(fi_tsend(staying.ep.get(), nullptr, 0, nullptr, 1, 3, nullptr));
    staying.complete();
    closing.ep.reset();
    Process::tell(1);
    staying.complete();
    EXPECT_TRUE(closing.is_quiet());
    Process::barrier();
  });
}

// Sandia OpenSHMEM does the first two, and MPICH the last.
TEST(SharedContexts, ATransmitContextMayBeBoundLateAndClosedEarlyOrLate) {
  alone([] {
    Owned<fid_stx> late;
    const Endpoint endpoint;
    Owned<fid_stx> early = open_transmit_context(*endpoint.home);
    EXPECT_EQ(fi_ep_bind(endpoint.ep, &early->fid, 0), 0);
    early.reset();
    late = open_transmit_context(*endpoint.home);
    const Sharer window(*endpoint.home, endpoint.av, late->fid, FI_RMA | FI_WRITE);
    must(fi_enable(window.ep.get()));
  });
}

}  // namespace
}  // namespace pinion::test
