// FI_SOURCE_ERR: a message from outside the address vector brings its sender's address.
#include "api/transfers.h"

namespace pinion::test {
namespace {

TEST(SourceError, AStrangersMessageCarriesAnAddressThatCanBeInserted) {
  for (const uint32_t format : {FI_SOCKADDR_IN, FI_ADDR_STR}) {
    run_processes({}, [format](Process& process) {
      const bool serves = process.rank == 0;
      Endpoint e({.caps = FI_TAGGED | FI_SOURCE | FI_SOURCE_ERR,
                  .hints = [format](fi_info& hints) { hints.addr_format = format; },
                  .counters = FI_RECV});
      using Text = std::array<char, 128>;
      Text own{};
      size_t own_bytes = own.size();
      must(fi_getname(&e.ep->fid, own.data(), &own_bytes));
      const Text other = process.exchange(own)[1 - process.rank];
      const auto insert = [&](const void* address) {
        fi_addr_t index = FI_ADDR_NOTAVAIL;
        EXPECT_EQ(fi_av_insert(e.av, address, 1, &index, 0, nullptr), 1);
        return index;
      };
      Bytes bytes(rendezvous_bytes);
      if (!serves) {
        const fi_addr_t server = insert(other.data());
        for (const size_t length : {size_t{8}, rendezvous_bytes}) e.send(server, pattern(length, 1), 5);
        e.receive(FI_ADDR_UNSPEC, bytes);
        e.send(server, {});
        return Process::barrier();
      }
      Text address{};
      for (const size_t length : {size_t{8}, rendezvous_bytes}) {
        e.start_receive(FI_ADDR_UNSPEC, bytes, 5);
        fi_cq_tagged_entry entry{};
        fi_addr_t source = 0;
        ssize_t result = 0;
        while ((result = fi_cq_readfrom(e.cq, &entry, 1, &source)) == -FI_EAGAIN) relax();
        ASSERT_EQ(result, -FI_EAVAIL);
        must(fi_cancel(&e.ep->fid, bytes.data()));  // too late: it has succeeded
        fi_cq_err_entry error{.err_data = address.data(), .err_data_size = length == 8 ? 0 : address.size()};
        ASSERT_EQ(fi_cq_readerr(e.cq, &error, 0), 1);
        EXPECT_EQ(error.err, FI_EADDRNOTAVAIL);
        EXPECT_EQ(std::tuple(error.op_context, error.len, error.tag, error.flags),
                  std::tuple(static_cast<void*>(bytes.data()), length, 5, FI_TAGGED | FI_RECV));
        EXPECT_TRUE(holds(std::span(bytes).first(length), 1));
        ASSERT_LE(error.err_data_size, address.size());
        EXPECT_EQ(std::memcmp(error.err_data, other.data(), error.err_data_size), 0);
      }
      EXPECT_EQ(fi_cntr_read(e.counter(FI_RECV)), 2);
      const fi_addr_t client = insert(address.data());
      e.send(client, {});
      EXPECT_EQ(e.receive(FI_ADDR_UNSPEC, bytes).source, client);
      Process::barrier();
    });
  }
}

}  // namespace
}  // namespace pinion::test
