// FI_EP_MSG endpoints for tests. Rank 0 listens, and the others connect.
#pragma once

#include "api/harness/rank.h"

namespace pinion::test {

struct Event {
  uint32_t type = 0;
  int error = 0;
  fid* subject = nullptr;
  Owned<fi_info> info;
  std::string data;  // the peer's
  std::string text;  // of an error
};

struct Connection {
  Owned<fid_cq> cq;
  Owned<fid_ep> ep;

  fi_cq_tagged_entry complete(Where where = {}) const {
    fi_cq_tagged_entry entry{};
    const ssize_t result = fi_cq_sread(cq.get(), &entry, 1, nullptr, 50000);
    if (result != 1) abandon("no completion: " + std::to_string(result), where);
    return entry;
  }
  void send(const std::string& text) const {
    const Array<char> out(text);
    must(fi_send(ep.get(), out.data(), out.size(), nullptr, FI_ADDR_UNSPEC, nullptr));
    complete();
  }
  [[nodiscard]] std::string receive() const {
    Array<char> in(mib);
    must(fi_recv(ep.get(), in.data(), in.size(), nullptr, FI_ADDR_UNSPEC, nullptr));
    std::string text(complete().len, '\0');
    copy_bytes(text.data(), in.data(), text.size());
    return text;
  }
};

inline Name name_of(fid* handle) {
  Name name{};
  size_t length = sizeof name;
  must(fi_getname(handle, &name, &length));
  return name;
}

class Side {
 public:
  Side()
      : home({.caps = FI_MSG | FI_RMA | FI_ATOMIC, .hints = [](fi_info& hints) {
                hints.ep_attr->type = FI_EP_MSG;
                hints.domain_attr->threading = FI_THREAD_DOMAIN;
              }}) {
    fi_eq_attr attributes{.wait_obj = FI_WAIT_FD};
    fid_eq* queue = nullptr;
    must(fi_eq_open(home.fabric.get(), &attributes, &queue, nullptr));
    eq.reset(queue);
  }

  // Rank 0 listens; all learn where.
  explicit Side(Process& process) : Side() {
    if (process.rank == 0) listen();
    listener = process.exchange(listener)[0];
  }

  void listen() {
    fid_pep* passive = nullptr;
    must(fi_passive_ep(home.fabric.get(), home.info.get(), &passive, nullptr));
    pep.reset(passive);
    must(fi_pep_bind(passive, &eq->fid, 0));
    must(fi_listen(passive));
    listener = name_of(&passive->fid);
  }

  [[nodiscard]] Connection open(fi_info* info) const {
    fi_cq_attr attributes{.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    fid_cq* cq = nullptr;
    fid_ep* ep = nullptr;
    must(fi_cq_open(home.domain.get(), &attributes, &cq, nullptr));
    must(fi_endpoint(home.domain.get(), info, &ep, nullptr));
    must(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    must(fi_ep_bind(ep, &eq->fid, 0));
    if (prepare) prepare(ep);
    return {Owned<fid_cq>(cq), Owned<fid_ep>(ep)};
  }

  [[nodiscard]] Connection dial(const std::string& data = "") const {
    Connection connection = open(home.info.get());
    must(fi_connect(connection.ep.get(), &listener, data.data(), data.size()));
    return connection;
  }

  [[nodiscard]] Event next(Where where = {}) const {
    alignas(fi_eq_cm_entry) std::array<char, 1024> buffer{};
    Event event;
    const ssize_t length = fi_eq_sread(eq.get(), &event.type, buffer.data(), buffer.size(), 50000, 0);
    if (length == -FI_EAVAIL) return next_error();
    if (length < 0) abandon("no event: " + std::to_string(length), where);
    const auto* entry = reinterpret_cast<const fi_eq_cm_entry*>(buffer.data());
    event.subject = entry->fid;
    event.info.reset(entry->info);
    event.data.assign(buffer.data() + sizeof *entry, length - sizeof *entry);
    return event;
  }

  Event expect(uint32_t type, Where where = {}) const {
    Event event = next(where);
    if (event.type != type) abandon("event " + std::to_string(event.type) + " " + event.text, where);
    return event;
  }

  // One whole handshake.
  [[nodiscard]] Connection connect() const {
    Connection connection = pep ? open(expect(FI_CONNREQ).info.get()) : dial();
    if (pep) must(fi_accept(connection.ep.get(), nullptr, 0));
    EXPECT_EQ(expect(FI_CONNECTED).subject, &connection.ep->fid);
    return connection;
  }

  Domain home;
  Owned<fid_eq> eq;
  Owned<fid_pep> pep;
  Name listener{};
  std::function<void(fid_ep*)> prepare;  // called on each endpoint before it is enabled

 private:
  [[nodiscard]] Event next_error() const {
    fi_eq_err_entry entry{};
    EXPECT_EQ(fi_eq_readerr(eq.get(), &entry, 0), sizeof entry);
    return {.error = entry.err,
            .subject = entry.fid,
            .data = {static_cast<const char*>(entry.err_data), entry.err_data_size},
            .text = fi_eq_strerror(eq.get(), entry.prov_errno, entry.err_data, nullptr, 0)};
  }
};

// Reads entries until there is none, and returns their errors. It never waits.
inline std::vector<int> errors_queued(fid_cq* cq) {
  std::vector<int> errors;
  for (fi_cq_err_entry entry{}; fi_cq_readerr(cq, &entry, 0) == 1; entry = {}) errors.push_back(entry.err);
  return errors;
}

}  // namespace pinion::test
