// Messages in every call form and size, and what their completions say.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>

#include "api/transfers.h"

namespace pinion::test {
namespace {

constexpr uint64_t wide_tag = 0x8123'4567'89ab'cdef;

enum class Form : uint8_t { plain, data, vector, message, message_data, message_inject, inject, inject_data };

bool injects(Form form) { return form >= Form::message_inject; }
bool completes(Form form) { return form < Form::inject; }
bool scatters(Form form) { return form >= Form::vector && form <= Form::message_inject; }
bool has_data(Form form) {
  return form == Form::data || form == Form::message_data || form == Form::inject_data;
}

uint64_t message_flags(Form form) {
  return FI_COMPLETION | (has_data(form) ? FI_REMOTE_CQ_DATA : 0) | (injects(form) ? FI_INJECT : 0);
}

ssize_t send_untagged(fid_ep* ep, Form form, Pieces& out, fi_addr_t to) {
  const auto [base, length] = out.iov[0];
  const fi_msg message{out.iov.data(), nullptr, out.iov.size(), to, &out, cq_data};
  switch (form) {
    case Form::plain:
      return fi_send(ep, base, length, nullptr, to, &out);
    case Form::data:
      return fi_senddata(ep, base, length, nullptr, cq_data, to, &out);
    case Form::vector:
      return fi_sendv(ep, out.iov.data(), nullptr, out.iov.size(), to, &out);
    case Form::inject:
      return fi_inject(ep, base, length, to);
    case Form::inject_data:
      return fi_injectdata(ep, base, length, cq_data, to);
    default:
      return fi_sendmsg(ep, &message, message_flags(form));
  }
}

ssize_t send_tagged(fid_ep* ep, Form form, Pieces& out, fi_addr_t to) {
  const auto [base, length] = out.iov[0];
  const fi_msg_tagged message{out.iov.data(), nullptr, out.iov.size(), to, wide_tag, 0, &out, cq_data};
  switch (form) {
    case Form::plain:
      return fi_tsend(ep, base, length, nullptr, to, wide_tag, &out);
    case Form::data:
      return fi_tsenddata(ep, base, length, nullptr, cq_data, to, wide_tag, &out);
    case Form::vector:
      return fi_tsendv(ep, out.iov.data(), nullptr, out.iov.size(), to, wide_tag, &out);
    case Form::inject:
      return fi_tinject(ep, base, length, to, wide_tag);
    case Form::inject_data:
      return fi_tinjectdata(ep, base, length, cq_data, to, wide_tag);
    default:
      return fi_tsendmsg(ep, &message, message_flags(form));
  }
}

// The number of pieces chooses the call.
ssize_t receive_any_form(fid_ep* ep, uint64_t kind, Pieces& in) {
  const auto [base, length] = in.iov[0];
  const size_t count = in.iov.size();
  if (kind == FI_MSG) {
    const fi_msg message{in.iov.data(), nullptr, count, FI_ADDR_UNSPEC, &in, 0};
    if (count == 1) return fi_recv(ep, base, length, nullptr, FI_ADDR_UNSPEC, &in);
    if (count == 2) return fi_recvmsg(ep, &message, FI_COMPLETION);
    return fi_recvv(ep, in.iov.data(), nullptr, count, FI_ADDR_UNSPEC, &in);
  }
  const fi_msg_tagged message{in.iov.data(), nullptr, count, FI_ADDR_UNSPEC, wide_tag, 0, &in, 0};
  if (count == 1) return fi_trecv(ep, base, length, nullptr, FI_ADDR_UNSPEC, wide_tag, 0, &in);
  if (count == 2) return fi_trecvmsg(ep, &message, FI_COMPLETION);
  return fi_trecvv(ep, in.iov.data(), nullptr, count, FI_ADDR_UNSPEC, wide_tag, 0, &in);
}

struct Transfer {
  uint64_t kind;
  Form form;
  size_t size;
  size_t receive_pieces;
  bool unexpected;
};

// From rank 0 to the next rank, which may be itself.
void transfer(Rank& r, const Transfer& t) {
  SCOPED_TRACE(testing::Message() << "form " << static_cast<int>(t.form) << ", " << t.size << " bytes into "
                                  << t.receive_pieces << " pieces, unexpected " << t.unexpected);
  constexpr size_t slack = 9;
  const bool sender = r.rank == 0;
  const bool receiver = r.other == 0;
  Bytes expected(t.size + slack);
  const auto message = std::span(expected).first(t.size);
  fill(message, t.size);
  Pieces out(message, scatters(t.form) ? 4 : 1);
  Pieces in(Bytes(expected.size()), t.receive_pieces);
  const auto post_receive = [&] { r.post([&] { return receive_any_form(r.ep, t.kind, in); }); };

  if (receiver && !t.unexpected) post_receive();
  if (receiver) r.tell(0);
  if (sender) {
    r.hear(r.other);
    r.post([&] { return (t.kind == FI_MSG ? send_untagged : send_tagged)(r.ep, t.form, out, r.other); });
    if (injects(t.form)) out.spoil();
  }
  if (receiver && t.unexpected) {
    await_unexpected(r, 1);
    post_receive();
  }
  if (sender && completes(t.form)) {
    EXPECT_EQ(r.complete(&out).flags & (FI_SEND | FI_RECV | FI_MSG | FI_TAGGED), FI_SEND | t.kind);
  }
  if (!receiver) return;
  const Completion got = r.complete(&in);
  EXPECT_EQ(got.flags, FI_RECV | t.kind | (has_data(t.form) ? FI_REMOTE_CQ_DATA : 0));
  EXPECT_EQ(got.len, t.size);
  EXPECT_EQ(got.source, 0U);
  EXPECT_TRUE(t.kind == FI_MSG || got.tag == wide_tag);
  EXPECT_TRUE(!has_data(t.form) || got.data == cq_data);
  ASSERT_TRUE(same(in.joined(), expected));
}

void transfer_every_form(Rank& r, uint64_t kind) {
  size_t turn = 0;
  for (int index = 0; index <= static_cast<int>(Form::inject_data); ++index, ++turn) {
    const auto form = static_cast<Form>(index);
    std::vector<size_t> sizes = size_classes();
    sizes.push_back(r.info->tx_attr->inject_size);
    for (const size_t size : sizes) {
      if (injects(form) && size > r.info->tx_attr->inject_size) continue;
      transfer(r, {kind, form, size, turn % 4 + 1, false});
      transfer(r, {kind, form, size, ++turn % 4 + 1, true});
    }
  }
}

TEST(Messages, UntaggedInEveryFormAndSize) {
  run_ranks([](Rank& r) { transfer_every_form(r, FI_MSG); });
}

TEST(Messages, TaggedInEveryFormAndSize) {
  run_ranks([](Rank& r) { transfer_every_form(r, FI_TAGGED); });
}

TEST(Messages, ToSelfInEveryFormAndSizeNeedNoLink) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& r) {
    transfer_every_form(r, FI_MSG);
    transfer_every_form(r, FI_TAGGED);
    EXPECT_GT(r.link_stats(FI_PINION_LINK_SELF).messages, 0U);
    EXPECT_EQ(r.link_stats().messages + r.link_stats().connections, 0U);
  });
}

TEST(Messages, ArriveWholeAroundEveryThreshold) {
  run_ranks([](Rank& r) {
    for (const size_t size : sizes_around_thresholds()) {
      transfer(r, {FI_TAGGED, Form::plain, size, 1, false});
      transfer(r, {FI_TAGGED, Form::message_data, size, 3, true});
    }
  });
}

TEST(Messages, HugeAndUnalignedInBothDirectionsAtOnce) {
  run_ranks([](Rank& r) {
    const size_t size = scaled(96 * mib, 9 * mib) + 12'345;
    Bytes out(size + 3);
    Bytes in(size + 2);
    const auto room = std::span(in).subspan(1, size);
    fill(std::span(out).subspan(3), r.rank);
    r.start_receive(r.other, room);
    r.send(r.other, std::span(out).subspan(3));
    EXPECT_EQ(r.complete(room.data()).len, size);
    EXPECT_TRUE(holds(room, r.other));
    EXPECT_EQ(value_of(in[0]) | value_of(in[size + 1]), 0);
    EXPECT_EQ(r.link_stats().message_bytes, size);
  });
}

// As a container's default profile does.
void deny_cross_memory_attach(Process& process) {
  if (process.rank == 0) return;
  std::array<sock_filter, 5> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)}};
  const sock_fprog program{rules.size(), rules.data()};
  must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) GTEST_SKIP() << "seccomp is not available";
}

TEST(Messages, AndRmaAreCopiedWhereOneSideMayNotAttach) {
  if (over_verbs()) GTEST_SKIP() << "only the local link attaches";
  run_ranks({.prepare = deny_cross_memory_attach}, [](Rank& r) {
    constexpr size_t size = 3 * mib + 1;
    const Bytes out = pattern(size, r.rank);
    Bytes window(size);
    Bytes in(size);
    const Region region(r.domain, window);
    const Target target = r.exchange(region.target)[r.other];
    r.start_receive(r.other, in);
    r.send(r.other, out);
    r.complete(in.data());
    EXPECT_TRUE(holds(in, r.other));
    EXPECT_EQ(r.write(r.other, out, target), 0);
    EXPECT_EQ(r.read(r.other, in, target), 0);
    EXPECT_TRUE(same(in, out));
    r.barrier();
    EXPECT_TRUE(r.rank == 0 || r.link_stats().copied_bytes == 3 * size) << r.link_stats().copied_bytes;
  });
}

TEST(Messages, EmptyOnesNeedNoBuffer) {
  run_ranks([](Rank& r) {
    int sent = 0;
    int received = 0;
    const fi_msg out{.addr = static_cast<fi_addr_t>(r.other), .context = &sent, .data = cq_data};
    r.post([&] { return fi_recvv(r.ep, nullptr, nullptr, 0, FI_ADDR_UNSPEC, &received); });
    r.post([&] { return fi_sendmsg(r.ep, &out, FI_COMPLETION | FI_REMOTE_CQ_DATA); });
    r.complete(&sent);
    const Completion got = r.complete(&received);
    EXPECT_EQ(got.len, 0U);
    EXPECT_EQ(got.data, cq_data);
  });
}

TEST(Messages, TravelWithDescriptorsAndFromReadOnlyPages) {
  run_ranks([](Rank& r) {
    constexpr size_t size = 512 * kib;
    auto* out = static_cast<uint8_t*>(mmap(nullptr, size, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    fill({out, size}, r.rank);
    must(mprotect(out, size, PROT_READ));
    Bytes in(size);
    const Region source(r.domain, out, size, FI_SEND);
    const Region sink(r.domain, in, FI_RECV);
    for (const size_t length : size_classes()) {
      const size_t offset = length % 777;
      r.post([&] { return fi_recv(r.ep, &in[offset], length, fi_mr_desc(sink.mr.get()), r.other, &in); });
      r.post([&] { return fi_send(r.ep, out, length, fi_mr_desc(source.mr.get()), r.other, out); });
      r.complete_all(2);
      EXPECT_TRUE(holds(std::span(in).subspan(offset, length), r.other)) << length;
    }
  });
}

// Both ranks send before either has a connection, so the connects cross too.
TEST(Messages, KeepTheirOrderAcrossSizesAndInjects) {
  run_ranks([](Rank& r) {
    const size_t count = scaled(1500, 150);
    const std::vector<size_t> classes = size_classes();
    auto random = seeded(1);
    std::vector<Bytes> out;
    std::vector<Bytes> in;
    for (size_t i = 0; i < count; ++i) {
      out.push_back(pattern(classes[random() % (i % 8 == 0 ? classes.size() : 5)] + 1, i));
      in.emplace_back(out.back().size());
    }
    size_t posted = 0;
    size_t pending = count;
    for (size_t i = 0; i < count; ++i) {
      if (out[i].size() <= r.info->tx_attr->inject_size && i % 2 == 0) {
        r.post([&] { return fi_tinject(r.ep, out[i].data(), out[i].size(), r.other, 0); });
      } else {
        r.post([&] { return send_with(r, r.other, out[i], 0, FI_COMPLETION | (i % 3 == 0 ? FI_MORE : 0)); });
        ++pending;
      }
      if (i % 64 != 20) continue;
      while (posted < std::min(count, i + 20)) r.start_receive(r.other, in[posted++]);
    }
    while (posted < count) r.start_receive(r.other, in[posted++]);
    r.complete_all(pending);
    for (size_t i = 0; i < count; ++i) ASSERT_TRUE(same(in[i], out[i])) << "message " << i;
  });
}

// On any machine, the local link tries its route through memory within 128 large packets.
TEST(Messages, InPiecesArriveWholeByEitherRoute) {
  run_ranks([](Rank& r) {
    for (size_t i = 0; i < scaled<size_t>(300, 4); ++i) {
      const size_t size = 6200 + 5 * i;
      if (r.rank == 0) {
        const Pieces out(pattern(size, i), 4);
        r.post([&] { return fi_tsendv(r.ep, out.iov.data(), nullptr, out.iov.size(), 1, 0, &r); });
        r.complete(&r);
      } else {
        Bytes in(size);
        r.receive(0, in);
        ASSERT_TRUE(holds(in, i)) << size;
      }
    }
  });
}

TEST(Messages, ALongStreamLosesNothingThoughTheQueueIsSmall) {
  run_ranks({.options = {.cq_size = 4}}, [](Rank& r) {
    Array<uint64_t> numbers(scaled(50'000, 3000));
    for (size_t i = 0; i < numbers.size(); ++i) {
      set_value(numbers[i], r.rank == 0 ? i : ~0ULL);
      r.rank == 0 ? r.start_send(1, bytes_in(numbers[i])) : r.start_receive(0, bytes_in(numbers[i]));
    }
    r.poll_until([&] {
      std::ignore = fi_cq_read(r.cq, nullptr, 0);
      return r.completions.size() == numbers.size();
    });
    r.complete_all(numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) ASSERT_EQ(value_of(numbers[i]), i);
  });
}

TEST(Messages, ASendThatIsAcceptedLeavesBeforeClose) {
  run_ranks([](Rank& r) {
    r.connect_all();
    for (uint64_t i = 0; i < 20; ++i) {
      Value<uint64_t> number(i);
      if (r.rank == 0) r.post([&] { return fi_tinject(r.ep, number.data(), sizeof i, 1, 0); });
    }
    if (r.rank == 0) return r.drop();
    for (uint64_t i = 0; i < 20; ++i) {
      Value<uint64_t> number(~0ULL);
      r.receive(0, bytes_in(number));
      EXPECT_EQ(number.get(), i);
    }
  });
}

TEST(Messages, WorkWithOnlyTheCapabilityAskedForAndAnAddressMap) {
  for (const uint64_t kind : {FI_MSG, FI_TAGGED}) {
    const Options options{
        .caps = kind, .hints = [](fi_info& hints) { hints.domain_attr->mr_mode = 0; }, .av_type = FI_AV_MAP};
    run_ranks({.options = options}, [&](Rank& r) {
      Pieces out(pattern(rendezvous_bytes, r.rank), 1);
      Pieces in(Bytes(rendezvous_bytes), 1);
      r.post([&] { return receive_any_form(r.ep, kind, in); });
      r.post([&] { return (kind == FI_MSG ? send_untagged : send_tagged)(r.ep, Form::plain, out, r.other); });
      r.complete_all(2);
      EXPECT_TRUE(holds(in.joined(), r.other));
    });
  }
}

TEST(BadInput, IsRefusedAtOnceAndTheEndpointGoesOn) {
  run_ranks([](Rank& r) {
    const Bytes bytes(r.info->tx_attr->inject_size + 1);
    Bytes room(64);
    const std::vector<iovec> too_many(r.info->tx_attr->iov_limit + 1, {room.data(), 1});
    const std::array<iovec, 2> overflowing{{{room.data(), SIZE_MAX}, {room.data(), 2}}};
    const auto refused = [](ssize_t result) { return result == -FI_EINVAL || result == -FI_EMSGSIZE; };
    EXPECT_EQ(fi_inject(r.ep, bytes.data(), bytes.size(), r.other), -FI_EMSGSIZE);
    EXPECT_EQ(fi_tinject(r.ep, bytes.data(), bytes.size(), r.other, 0), -FI_EMSGSIZE);
    EXPECT_EQ(fi_inject_write(r.ep, bytes.data(), bytes.size(), r.other, 0, 0), -FI_EMSGSIZE);
    EXPECT_EQ(fi_send(r.ep, room.data(), r.info->ep_attr->max_msg_size + 1, nullptr, r.other, &r),
              -FI_EMSGSIZE);
    EXPECT_PRED1(refused, fi_sendv(r.ep, overflowing.data(), nullptr, 2, r.other, &r));
    EXPECT_EQ(fi_sendv(r.ep, too_many.data(), nullptr, too_many.size(), r.other, &r), -FI_EINVAL);
    EXPECT_EQ(fi_trecvv(r.ep, too_many.data(), nullptr, too_many.size(), r.other, 0, 0, &r), -FI_EINVAL);
    EXPECT_EQ(fi_sendv(r.ep, nullptr, nullptr, 1, r.other, &r), -FI_EINVAL);
    EXPECT_EQ(fi_send(r.ep, nullptr, 8, nullptr, r.other, &r), -FI_EINVAL);
    EXPECT_EQ(fi_trecv(r.ep, nullptr, 8, nullptr, r.other, 0, 0, &r), -FI_EINVAL);
    EXPECT_EQ(fi_sendmsg(r.ep, nullptr, 0), -FI_EINVAL);
    EXPECT_EQ(fi_trecvmsg(r.ep, nullptr, 0), -FI_EINVAL);
    for (const fi_addr_t nobody : {fi_addr_t{2}, fi_addr_t{1} << 40, FI_ADDR_NOTAVAIL}) {
      EXPECT_EQ(fi_tsend(r.ep, room.data(), 8, nullptr, nobody, 0, &r), -FI_EINVAL) << nobody;
      EXPECT_EQ(fi_inject(r.ep, room.data(), 8, nobody), -FI_EINVAL) << nobody;
      EXPECT_EQ(fi_read(r.ep, room.data(), 8, nullptr, nobody, 0, 0, &r), -FI_EINVAL) << nobody;
    }
    EXPECT_EQ(fi_trecv(r.ep, room.data(), 8, nullptr, 2, 0, 0, &r), -FI_EINVAL);
    expect_messages_flow(r, r.other);
  });
}

}  // namespace
}  // namespace pinion::test
