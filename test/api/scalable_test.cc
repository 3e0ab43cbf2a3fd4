// Scalable endpoints: named receive contexts, their one source address, and the life of each context.
#include <array>
#include <thread>

#include "api/objects.h"
#include "api/transfers.h"

namespace pinion::test {
namespace {

constexpr int context_bits = 8;
const Options scalable{.caps = Options{}.caps | FI_NAMED_RX_CTX};

fi_addr_t named(fi_addr_t peer, int context) { return fi_rx_addr(peer, context, context_bits); }

// The two contexts with one index, and the queue that they share.
struct Contexts {
  // Polls this queue alone, as a thread that owns it would.
  Completion next(Where where = {}) const {
    for (Completion completion{};; relax(where)) {
      const ssize_t count = fi_cq_readfrom(cq.get(), &completion, 1, &completion.source);
      if (count == 1) return completion;
      if (count == -FI_EAGAIN) continue;
      fi_cq_err_entry error{};
      if (fi_cq_readerr(cq.get(), &error, 0) != 1) abandon("the queue cannot be read", where);
      completion.op_context = error.op_context;
      completion.err = error.err;
      return completion;
    }
  }
  Completion complete(const void* context, Where where = {}) const {
    Completion completion = next(where);
    if (completion.err != 0) abandon(fi_strerror(completion.err), where);
    if (completion.op_context != context) abandon("another operation completed", where);
    return completion;
  }
  [[nodiscard]] bool is_quiet() const {
    fi_cq_tagged_entry entry{};
    return fi_cq_read(cq.get(), &entry, 1) == -FI_EAGAIN;
  }
  // Polls until that rank tells this one something.
  void await(int rank) const {
    for (; !Process::has_news(rank); relax()) EXPECT_TRUE(is_quiet());
    Process::hear(rank);
  }
  void start_send(fi_addr_t peer, Bytes& bytes, uint64_t tag = 0, Where where = {}) const {
    must(fi_tsend(tx.get(), bytes.data(), bytes.size(), nullptr, peer, tag, &bytes), where);
  }
  void start_receive(fi_addr_t peer, Bytes& bytes, uint64_t tag = 0, Where where = {}) const {
    must(fi_trecv(rx.get(), bytes.data(), bytes.size(), nullptr, peer, tag, 0, &bytes), where);
  }
  // The message is the pattern whose seed is its tag.
  void send(fi_addr_t peer, size_t size, uint64_t tag, Where where = {}) const {
    Bytes bytes = pattern(size, tag);
    start_send(peer, bytes, tag, where);
    complete(&bytes, where);
  }
  fi_addr_t receive(fi_addr_t peer, size_t size, uint64_t tag, Where where = {}) const {
    Bytes bytes(size);
    start_receive(peer, bytes, tag, where);
    const fi_addr_t source = complete(&bytes, where).source;
    EXPECT_TRUE(holds(bytes, tag));
    return source;
  }

  Owned<fid_cq> cq;
  Owned<fid_ep> tx, rx;
};

// A scalable endpoint whose contexts are opened on request.
struct Scalable {
  explicit Scalable(size_t count, const Options& options = scalable)
      : home(options), av(opened(fi_av_open, home.domain, {.rx_ctx_bits = context_bits})), contexts(count) {
    home.info->ep_attr->tx_ctx_cnt = home.info->ep_attr->rx_ctx_cnt = count;
    fid_ep* made = nullptr;
    must(fi_scalable_ep(home.domain.get(), home.info.get(), &made, nullptr));
    sep.reset(made);
    must(fi_scalable_ep_bind(made, &av->fid, 0));
    must(fi_enable(made));
  }

  Contexts& open(int index, uint64_t sides = FI_TRANSMIT | FI_RECV) {
    Contexts& pair = contexts.at(index);
    if (!pair.cq) pair.cq = opened(fi_cq_open, home.domain, {.format = FI_CQ_FORMAT_TAGGED});
    for (const uint64_t side : {FI_TRANSMIT, FI_RECV}) {
      if ((sides & side) == 0) continue;
      fid_ep* made = nullptr;
      must(side == FI_RECV ? fi_rx_context(sep.get(), index, nullptr, &made, nullptr)
                           : fi_tx_context(sep.get(), index, nullptr, &made, nullptr));
      (side == FI_RECV ? pair.rx : pair.tx).reset(made);
      must(fi_ep_bind(made, &pair.cq->fid, side));
      must(fi_enable(made));
    }
    return pair;
  }
  void open_all() {
    for (size_t index = 0; index < contexts.size(); ++index) open(static_cast<int>(index));
  }
  [[nodiscard]] Name name() const {
    Name own{};
    size_t length = sizeof own.storage;
    must(fi_getname(&sep->fid, &own.storage, &length));
    return own;
  }
  fi_addr_t insert(const Name& peer) const {
    fi_addr_t index = FI_ADDR_NOTAVAIL;
    if (fi_av_insert(av.get(), &peer.storage, 1, &index, 0, nullptr) != 1) abandon("fi_av_insert failed");
    return index;
  }

  Domain home;
  Owned<fid_av> av;
  Owned<fid_ep> sep;
  std::vector<Contexts> contexts;
};

// Two ranks with a scalable endpoint each. Rank N is fi_addr_t N.
void run_pair(size_t count, const std::function<void(Process&, Scalable&)>& body, const Job& job = {},
              const Options& options = scalable) {
  run_processes(job, [&](Process& p) {
    Scalable s(count, options);
    for (const Name& name : p.exchange(s.name())) s.insert(name);
    body(p, s);
    p.barrier();
  });
}

TEST(Scalable, EveryContextReachesEveryOtherAsOneSource) {
  run_pair(3, [](Process& p, Scalable& s) {
    s.open_all();
    const fi_addr_t other = 1 - p.rank;
    for (int from = 0; from < 3; ++from) {
      for (int to = 0; to < 3; ++to) {
        const size_t size = size_classes()[(from * 3 + to) % size_classes().size()];
        if (p.rank == 0) {
          s.contexts[from].send(named(other, to), size, from);
          continue;
        }
        // Open MPI names a context in directed receives too, which is the same source.
        const std::array sources{other, named(other, 2), fi_addr_t{FI_ADDR_UNSPEC}};
        EXPECT_EQ(s.contexts[to].receive(sources[(from + to) % 3], size, from), other);
      }
    }
    for (const Contexts& pair : s.contexts) EXPECT_TRUE(pair.is_quiet());
  });
}

TEST(Scalable, ADirectedReceiveTellsPeersFromTheEndpointsOwnContexts) {
  run_pair(2, [](Process& p, Scalable& s) {
    s.open_all();
    if (p.rank == 1) s.contexts[1].send(named(0, 1), 8, 1);
    p.barrier();
    if (p.rank == 1) return;
    for (int from = 0; from < 2; ++from) s.contexts[from].send(named(0, 1), 16, 1);
    for (int count = 0; count < 2; ++count) EXPECT_EQ(s.contexts[1].receive(0, 16, 1), 0U);
    EXPECT_EQ(s.contexts[1].receive(1, 8, 1), 1U);
  });
}

TEST(Scalable, TalksToAnOrdinaryEndpointThatInsertsItLate) {
  alone([] {
    Scalable s(2);
    s.open_all();
    Endpoint plain;
    const fi_addr_t peer = s.insert(plain.name());
    Bytes out = pattern(8, 1);
    Bytes in(8);
    s.contexts[1].start_send(peer, out);
    plain.start_receive(FI_ADDR_UNSPEC, in);
    plain.poll_until([&] { return !s.contexts[1].is_quiet(); });
    EXPECT_EQ(plain.complete(in.data()).source, FI_ADDR_NOTAVAIL);

    const fi_addr_t source = plain.insert(s.name());
    s.contexts[1].send(peer, 8, 2);
    EXPECT_EQ(plain.receive(source, in, 2).source, source);
    plain.send(source, pattern(8, 3), 3);
    EXPECT_EQ(s.contexts[0].receive(peer, 8, 3), peer);
  });
}

TEST(Scalable, RmaAndAtomicsGoThroughTheNamedContext) {
  run_pair(2, [](Process& p, Scalable& s) {
    s.open_all();
    Bytes window(64 * kib);
    const Region region(s.home.domain.get(), window);
    const Target target = p.exchange(region.target)[1];
    const Contexts& pair = s.contexts[1];
    if (p.rank == 1) {
      const Completion written = pair.next();
      EXPECT_EQ(written.data, 7U);
      EXPECT_EQ(written.source, 0U);
      EXPECT_TRUE(holds(std::span(window).subspan(8), 1));
      pair.receive(0, 8, 9);
      EXPECT_EQ(value_of(window[0]), 10);
      EXPECT_TRUE(s.contexts[0].is_quiet());
      return;
    }
    const fi_addr_t peer = named(1, 1);
    Bytes bytes = pattern(window.size() - 8, 1);
    must(fi_writedata(pair.tx.get(), bytes.data(), bytes.size(), nullptr, 7, peer, target.address + 8,
                      target.key, &bytes));
    pair.complete(&bytes);
    const Value<uint64_t> addend(5);
    for (uint64_t expected = 0; expected < 10; expected += 5) {
      Value<uint64_t> before(99);
      must(fi_fetch_atomic(pair.tx.get(), addend.data(), 1, nullptr, before.data(), nullptr, peer,
                           target.address, target.key, FI_UINT64, FI_SUM, &before));
      pair.complete(&before);
      EXPECT_EQ(before.get(), expected);
    }
    wipe(bytes);
    must(fi_read(pair.tx.get(), bytes.data(), bytes.size(), nullptr, peer, target.address + 8, target.key,
                 &bytes));
    pair.complete(&bytes);
    EXPECT_TRUE(holds(bytes, 1));
    pair.send(peer, 8, 9);
  });
}

TEST(Scalable, ThreadsEachOpenAndUseAContext) {
  const Options options{.caps = scalable.caps, .hints = thread_safe};
  const auto body = [](Process& p, Scalable& s) {
    const auto work = [&](int index) {
      const Contexts& pair = s.open(index);
      // Each thread sends to its neighbour's context, which may not exist yet.
      for (uint64_t round = 0; round < scaled(100U, 6U); ++round) {
        const size_t size = size_classes()[round % size_classes().size()];
        Bytes out = pattern(size, round * 3 + index);
        Bytes in(size);
        pair.start_receive(1 - p.rank, in, round);
        pair.start_send(named(1 - p.rank, (index + 1) % 3), out, round);
        for (int count = 0; count < 2; ++count) ASSERT_EQ(pair.next().err, 0);
        ASSERT_TRUE(holds(in, round * 3 + (index + 2) % 3));
      }
    };
    const std::array threads{std::jthread(work, 0), std::jthread(work, 1), std::jthread(work, 2)};
  };
  run_pair(3, body, {}, options);
}

TEST(Scalable, UnusedContextsCostTwoDescriptorsAndNoPinnedMemory) {
  alone([] {
    Scalable first(1);
    const size_t before = open_descriptors();
    const Scalable few(1);
    const size_t for_one = open_descriptors() - before;
    Scalable many(33);
    EXPECT_LE(open_descriptors() - before, 2 * (for_one + 32));
    EXPECT_EQ(many.home.cache_stats().pinned_bytes, 0U);
    first.open(0, FI_TRANSMIT);
    const uint64_t pinned = many.home.cache_stats().pinned_bytes;
    EXPECT_EQ(pinned != 0, over_verbs());
    first.open(0, FI_RECV);
    EXPECT_EQ(many.home.cache_stats().pinned_bytes, pinned);
  });
}

TEST(Scalable, AContextThatThePeerLacksIsRefusedEvenIfItsPortIsInUse) {
  const auto body = [] {
    Scalable sender(1);
    const Contexts& pair = sender.open(0);
    // Two ports in a row that are certainly free.
    const Name first = Scalable(2).name();
    Endpoint plain({.node = first.ip(), .service = first.port()});
    Endpoint stranger({.node = first.ip(), .service = std::to_string(std::stoi(first.port()) + 1)});
    Bytes bytes(8);
    pair.start_send(named(sender.insert(plain.name()), 1), bytes);
    EXPECT_EQ(pair.next().err, FI_ECONNREFUSED);

    pair.send(sender.insert(stranger.name()), 8, 1);
    stranger.receive(FI_ADDR_UNSPEC, bytes, 1);
    EXPECT_EQ(stranger.stats().received_messages, 1U);
  };
  alone(body, {.must_warn = {"has no such context"}});
}

TEST(Scalable, ClosingOneContextDropsItsOperationsAndSparesTheOther) {
  run_pair(2, [](Process& p, Scalable& s) {
    Contexts& pair = s.open(1);
    const fi_addr_t peer = named(1 - p.rank, 1);
    Bytes bytes(mib);
    if (p.rank == 0) {
      pair.send(peer, 8, 1);
      pair.start_send(peer, bytes, 2);  // which nobody receives
      pair.start_receive(1, bytes, 3);
      pair.tx.reset();
      p.tell(1);
      pair.complete(&bytes);
      EXPECT_TRUE(holds(bytes, 3));
      s.open(1, FI_TRANSMIT).send(peer, 8, 4);
      EXPECT_TRUE(pair.is_quiet());
      return;
    }
    pair.receive(0, 8, 1);
    pair.start_receive(0, bytes, 4);
    pair.rx.reset();
    pair.await(0);
    pair.send(peer, mib, 3);
    s.open(1, FI_RECV).receive(0, 8, 4);
    EXPECT_TRUE(all_zero(bytes));
  });
}

TEST(Scalable, AContextCanBeOpenedAgainAndMessagesWaitForIt) {
  run_pair(2, [](Process& p, Scalable& s) {
    for (uint64_t round = 0; round < 2; ++round) {
      Bytes bytes = pattern(8, round);
      if (p.rank == 0) s.open(1, FI_TRANSMIT).start_send(named(1, 1), bytes, round);
      p.barrier();
      if (p.rank == 0) s.contexts[1].complete(&bytes);
      if (p.rank == 1) s.open(1, FI_RECV).receive(0, 8, round);
      s.contexts[1].tx.reset();
      s.contexts[1].rx.reset();
      p.barrier();
    }
  });
}

TEST(Scalable, RemoteDataWaitsForTheReceiveContext) {
  run_pair(1, [](Process& p, Scalable& s) {
    const Contexts& pair = s.open(0, FI_TRANSMIT);
    Bytes window(8);
    const Region region(s.home.domain.get(), window);
    const Target target = p.exchange(region.target)[1];
    if (p.rank == 0) {
      const iovec piece{window.data(), window.size()};
      const fi_rma_iov remote{target.address, window.size(), target.key};
      const fi_msg_rma message{&piece, nullptr, 1, 1, &remote, 1, &window, 7};
      must(fi_writemsg(pair.tx.get(), &message, FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE));
      pair.complete(&window);
      return p.tell(1);
    }
    pair.await(0);
    EXPECT_EQ(s.open(0, FI_RECV).next().data, 7U);
  });
}

TEST(Scalable, AReusedIndexNamesTheNewPeersContexts) {
  alone([] {
    Scalable sender(1);
    const Contexts& pair = sender.open(0);
    Scalable first(2);
    Scalable second(2);
    for (Scalable* receiver : {&first, &second}) {
      receiver->open(1);
      fi_addr_t peer = sender.insert(receiver->name());
      ASSERT_EQ(peer, 0U);
      pair.send(named(peer, 1), 8, 1);
      receiver->contexts[1].receive(FI_ADDR_UNSPEC, 8, 1);
      must(fi_av_remove(sender.av.get(), &peer, 1, 0));
      EXPECT_EQ(fi_tinject(pair.tx.get(), nullptr, 0, named(peer, 1), 0), -FI_EINVAL);
    }
    fi_pinion_endpoint_stats stats{};
    do {
      relax();
      ASSERT_TRUE(pair.is_quiet() && first.contexts[1].is_quiet() && second.contexts[1].is_quiet());
      must(sender.home.ops->endpoint_stats(pair.tx.get(), &stats, sizeof stats));
    } while (stats.peers != 0);
  });
}

TEST(Scalable, ADirectedReceiveFailsWhenThePeerDies) {
  const auto body = [](Process& p) {
    Scalable s(2);
    const Contexts& pair = s.open(1);
    for (const Name& name : p.exchange(s.name())) s.insert(name);
    if (p.rank == 1) {
      pair.send(named(0, 1), 8, 1);
      p.await_death();
    }
    pair.receive(1, 8, 1);
    Bytes bytes(8);
    pair.start_receive(1, bytes, 3);
    p.kill(1);
    EXPECT_NE(pair.next().err, 0);
  };
  run_processes({.may_warn = {"peer"}}, body);
}

TEST(Scalable, MistakesAreRefused) {
  alone([] {
    Scalable s(2);
    fid_ep* sep = s.sep.get();
    fid_ep* made = nullptr;
    EXPECT_EQ(sep->fid.fclass, FI_CLASS_SEP);
    for (const int index : {-1, 2}) {
      EXPECT_EQ(fi_tx_context(sep, index, nullptr, &made, nullptr), -FI_EINVAL);
      EXPECT_EQ(fi_rx_context(sep, index, nullptr, &made, nullptr), -FI_EINVAL);
    }
    fi_tx_attr attributes{.inject_size = mib};
    EXPECT_EQ(fi_tx_context(sep, 1, &attributes, &made, nullptr), -FI_EINVAL);
    attributes = {};
    must(fi_tx_context(sep, 1, &attributes, &made, nullptr));
    const Owned<fid_ep> unbound(made);
    EXPECT_EQ(attributes.inject_size, s.home.info->tx_attr->inject_size);
    EXPECT_EQ(fi_enable(made), -FI_ENOCQ);
    EXPECT_EQ(fi_close(&sep->fid), -FI_EBUSY);

    const Contexts& pair = s.open(0);
    EXPECT_EQ(fi_tx_context(sep, 0, nullptr, &made, nullptr), -FI_EBUSY);
    EXPECT_EQ(fi_scalable_ep_bind(sep, &pair.cq->fid, FI_RECV), -FI_EINVAL);
    EXPECT_EQ(fi_ep_bind(unbound.get(), &pair.cq->fid, FI_RECV), -FI_EBADFLAGS);
    const fi_addr_t self = s.insert(s.name());
    EXPECT_EQ(fi_inject(sep, nullptr, 0, self), -FI_EOPBADSTATE);
    EXPECT_EQ(fi_inject(pair.rx.get(), nullptr, 0, self), -FI_EOPNOTSUPP);
    EXPECT_EQ(fi_recv(pair.tx.get(), nullptr, 0, nullptr, self, nullptr), -FI_EOPNOTSUPP);

    fi_info* info = s.home.info.get();
    EXPECT_EQ(fi_endpoint(s.home.domain.get(), info, &made, nullptr), -FI_EINVAL);
    info->ep_attr->rx_ctx_cnt = info->domain_attr->max_ep_rx_ctx + 1;
    EXPECT_EQ(fi_scalable_ep(s.home.domain.get(), info, &made, nullptr), -FI_EINVAL);
  });
}

}  // namespace
}  // namespace pinion::test
