// A pending pthread_cancel waits until a call that does not block has returned. Acting on it inside the
// provider would abort the process.
#include <pthread.h>

#include "api/harness/rank.h"

namespace pinion::test {
namespace {

// Leaves a cancellation pending for the rest of the rank's life.
void doom_this_thread() {
  must(pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr));
  must(pthread_cancel(pthread_self()));
}

// Only `call` runs with cancellation enabled, since the harness sleeps and writes.
ssize_t cancellably(const std::function<ssize_t()>& call) {
  int state = 0;
  must(pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, nullptr));
  const ssize_t result = call();
  must(pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state));
  EXPECT_EQ(state, PTHREAD_CANCEL_ENABLE) << "the call did not restore the state";
  return result;
}

void poll_once(Rank& r) {
  cancellably([&] { return r.poll(), 0; });
  relax();
}

// Returns the error code of the completion.
int carry_out(Rank& r, const std::function<ssize_t()>& post) {
  ssize_t result = 0;
  while ((result = cancellably(post)) == -FI_EAGAIN) poll_once(r);
  must(result);
  while (r.completions.empty()) poll_once(r);
  return r.next().err;
}

int send(Rank& r, const Bytes& bytes) {
  return carry_out(r, [&] { return fi_tsend(r.ep, bytes.data(), bytes.size(), nullptr, r.other, 0, &r); });
}

int receive(Rank& r, Bytes& bytes) {
  return carry_out(r, [&] { return fi_trecv(r.ep, bytes.data(), bytes.size(), nullptr, r.other, 0, 0, &r); });
}

TEST(PendingCancellation, SparesConnectingAndMessagesOfEverySize) {
  run_ranks([](Rank& r) {
    doom_this_thread();
    for (const size_t size : {size_t{8}, size_t{20'000}, size_t{4} << 20}) {
      Bytes bytes = pattern(size, r.rank);
      EXPECT_EQ(r.rank == 0 ? send(r, bytes) : receive(r, bytes), 0);
      EXPECT_EQ(r.rank == 0 ? receive(r, bytes) : send(r, bytes), 0);
      EXPECT_TRUE(holds(bytes, 0));
    }
  });
}

TEST(PendingCancellation, SparesRegionsAndRma) {
  run_ranks([](Rank& r) {
    doom_this_thread();
    Bytes window(size_t{1} << 20);
    fid_mr* mr = nullptr;
    must(cancellably([&] {
      return fi_mr_reg(r.domain, window.data(), window.size(), remote_rights, 0, 1, 0, &mr, nullptr);
    }));
    must(cancellably([&] { return fi_close(&mr->fid); }));

    const Region region(r.domain, window);
    const Target target = r.exchange(region.target)[r.other];
    Bytes bytes = pattern(window.size(), r.rank);
    Bytes back(window.size());
    EXPECT_EQ(carry_out(r,
                        [&] {
                          return fi_write(r.ep, bytes.data(), bytes.size(), nullptr, r.other, target.address,
                                          target.key, &r);
                        }),
              0);
    r.barrier();
    EXPECT_EQ(carry_out(r,
                        [&] {
                          return fi_read(r.ep, back.data(), back.size(), nullptr, r.other, target.address,
                                         target.key, &r);
                        }),
              0);
    EXPECT_TRUE(holds(back, r.rank));
    r.barrier();
  });
}

TEST(PendingCancellation, SparesWakingASleeper) {
  run_ranks({.options = {.wait = FI_WAIT_UNSPEC}}, [](Rank& r) {
    r.connect_all();
    Bytes bytes(8);
    if (r.rank == 0) {
      doom_this_thread();
      r.poll_for(200ms);
      EXPECT_EQ(send(r, bytes), 0);
      return;
    }
    r.start_receive(0, bytes);
    fi_cq_tagged_entry entry{};
    EXPECT_EQ(fi_cq_sread(r.cq, &entry, 1, nullptr, 40'000), 1);
  });
}

TEST(PendingCancellation, SparesAPeersDeathAndItsWarning) {
  run_ranks({.job = {.may_warn = {""}}}, [](Rank& r) {
    r.connect_all();
    if (r.rank == 1) r.await_death();
    doom_this_thread();
    Bytes bytes(8);
    r.start_receive(1, bytes);
    r.kill(1);
    while (r.completions.empty()) poll_once(r);
    EXPECT_NE(r.next().err, 0);
  });
}

TEST(PendingCancellation, SparesOpeningAndClosing) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& r) {
    doom_this_thread();
    fid_domain* domain = nullptr;
    fid_ep* endpoint = nullptr;
    must(cancellably([&] { return fi_domain(r.home->fabric.get(), r.info, &domain, nullptr); }));
    must(cancellably([&] { return fi_close(&domain->fid); }));
    must(cancellably([&] { return fi_endpoint(r.domain, r.info, &endpoint, nullptr); }));
    must(fi_ep_bind(endpoint, &r.av->fid, 0));
    must(fi_ep_bind(endpoint, &r.cq->fid, FI_SEND | FI_RECV));
    must(cancellably([&] { return fi_enable(endpoint); }));
    must(cancellably([&] { return fi_close(&endpoint->fid); }));
  });
}

}  // namespace
}  // namespace pinion::test
