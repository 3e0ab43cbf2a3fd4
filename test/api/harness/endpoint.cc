#include "api/harness/endpoint.h"

#include <netdb.h>

#include <algorithm>
#include <array>

#include "api/harness/channel.h"
#include "api/harness/job.h"

namespace pinion::test {
namespace {

thread_local std::vector<Endpoint*> open_endpoints;

size_t entry_bytes(fi_cq_format format) {
  switch (format) {
    case FI_CQ_FORMAT_MSG:
      return sizeof(fi_cq_msg_entry);
    case FI_CQ_FORMAT_DATA:
      return sizeof(fi_cq_data_entry);
    case FI_CQ_FORMAT_TAGGED:
      return sizeof(fi_cq_tagged_entry);
    default:
      return sizeof(fi_cq_entry);
  }
}

uint64_t operations(const fi_pinion_link_stats& link) {
  return link.messages + link.reads + link.writes + link.atomics;
}

Completion read_error(fid_cq* cq) {
  fi_cq_err_entry entry{};
  if (fi_cq_readerr(cq, &entry, 0) != 1) abandon("FI_EAVAIL, yet no error entry");
  const char* text = fi_cq_strerror(cq, entry.prov_errno, entry.err_data, nullptr, 0);
  return {{entry.op_context, entry.flags, entry.len, entry.buf, entry.data, entry.tag},
          FI_ADDR_NOTAVAIL,
          entry.err,
          entry.olen,
          text != nullptr ? text : ""};
}

std::string describe(const Completion& completion) {
  std::ostringstream text;
  text << "completion of " << completion.op_context << ", flags " << std::hex << completion.flags << ", tag "
       << completion.tag << std::dec << ", length " << completion.len;
  if (completion.err != 0) text << ", error " << fi_strerror(completion.err) << ": " << completion.text;
  return text.str();
}

std::pair<std::string, std::string> numeric(const sockaddr_storage& address) {
  std::array<char, NI_MAXHOST> ip{};
  std::array<char, NI_MAXSERV> port{};
  must(getnameinfo(reinterpret_cast<const sockaddr*>(&address), sizeof address, ip.data(), ip.size(),
                   port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV));
  return {ip.data(), port.data()};
}

const char* or_null(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }
void* context_of(std::span<const uint8_t> bytes) { return const_cast<uint8_t*>(bytes.data()); }

}  // namespace

Owned<fi_info> make_hints(const Options& options) {
  Owned<fi_info> hints(fi_allocinfo());
  hints->caps = options.caps;
  if (buffers_on_device()) hints->caps |= FI_HMEM;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->av_type = options.av_type;
  hints->fabric_attr->prov_name = strdup("pinion");
  if (options.hints) options.hints(*hints);
  return hints;
}

Domain::Domain(const Options& options, Where where) {
  const uint64_t flags = options.node.empty() && options.service.empty() ? 0 : FI_SOURCE;
  fi_info* found = nullptr;
  const int result = fi_getinfo(api_version, or_null(options.node), or_null(options.service), flags,
                                make_hints(options).get(), &found);
  if (result != 0) abandon(std::string("fi_getinfo found no pinion: ") + fi_strerror(-result), where);
  info.reset(found);
  fid_fabric* opened_fabric = nullptr;
  must(fi_fabric(info->fabric_attr, &opened_fabric, nullptr));
  fabric.reset(opened_fabric);
  fid_domain* opened_domain = nullptr;
  must(fi_domain(fabric.get(), info.get(), &opened_domain, nullptr));
  domain.reset(opened_domain);
  must(fi_open_ops(&domain->fid, FI_PINION_OPS, 0, reinterpret_cast<void**>(&ops), nullptr));
}

fi_pinion_cache_stats Domain::cache_stats() const {
  fi_pinion_cache_stats stats{};
  must(ops->cache_stats(domain.get(), &stats, sizeof stats));
  return stats;
}

std::string Name::ip() const { return numeric(storage).first; }
std::string Name::port() const { return numeric(storage).second; }

Region::Region(fid_domain* domain, const void* address, size_t length, uint64_t access, Where where) {
  fid_mr* opened = nullptr;
  must(fi_mr_reg(domain, address, length, access, 0, 0, 0, &opened, nullptr), where);
  mr.reset(opened);
  target = {reinterpret_cast<uintptr_t>(address), fi_mr_key(opened)};
}

Endpoint::Endpoint(const Options& options, std::shared_ptr<Domain> shared, Where where)
    : home(shared ? std::move(shared) : std::make_shared<Domain>(options, where)),
      info(home->info.get()),
      domain(home->domain.get()),
      entry_bytes_(entry_bytes(options.format)) {
  must(fi_endpoint(domain, info, &ep, nullptr));
  open_queues(options);
  if (options.before_enable) options.before_enable(ep);
  must(fi_enable(ep));
  open_endpoints.push_back(this);
}

void Endpoint::open_queues(const Options& options) {
  fi_av_attr av_attr{.type = options.av_type};
  must(fi_av_open(domain, &av_attr, &av, nullptr));
  must(fi_ep_bind(ep, &av->fid, 0));
  fi_cq_attr cq_attr{.size = options.cq_size, .format = options.format, .wait_obj = options.wait};
  must(fi_cq_open(domain, &cq_attr, &cq, nullptr));
  must(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV | (options.selective ? FI_SELECTIVE_COMPLETION : 0)));
  for (const uint64_t event : {FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE}) {
    if ((options.counters & event) == 0) continue;
    fi_cntr_attr attr{.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
    fid_cntr* opened = nullptr;
    must(fi_cntr_open(domain, &attr, &opened, nullptr));
    counters_[event].reset(opened);
    must(fi_ep_bind(ep, &opened->fid, event));
  }
}

void Endpoint::settle(Where where) {
  const auto limit = Clock::now() + settle_time;
  poll();
  while (ep != nullptr && home->ops->census(ep, nullptr, nullptr) != 0) {
    if (Clock::now() > limit) abandon("the census is not empty:\n" + census(), where);
    step(where);
  }
}

void Endpoint::drop(Where where) {
  const fi_pinion_link_stats wrong = link_stats(over_verbs() ? FI_PINION_LINK_LOCAL : FI_PINION_LINK_VERBS);
  if (operations(wrong) + wrong.connections != 0) abandon("the wrong link carried traffic", where);
  count_operations(operations(link_stats()));
  std::erase(open_endpoints, this);
  must(fi_close(&std::exchange(ep, nullptr)->fid), where);
}

void Endpoint::close(Where where) {
  if (!home) return;
  settle(where);
  if (!completions.empty()) {
    abandon(std::to_string(completions.size()) + " unread, the first a " + describe(completions[0]), where);
  }
  if (ep != nullptr) drop(where);
  counters_.clear();
  must(fi_close(&std::exchange(cq, nullptr)->fid));
  must(fi_close(&std::exchange(av, nullptr)->fid));
  home.reset();
}

Name Endpoint::name() const {
  Name own{};
  size_t length = sizeof own.storage;
  must(fi_getname(&ep->fid, &own.storage, &length));
  return own;
}

fi_addr_t Endpoint::insert(const Name& peer, Where where) {
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  if (fi_av_insert(av, &peer.storage, 1, &index, 0, nullptr) != 1) abandon("fi_av_insert failed", where);
  return index;
}

void Endpoint::poll() {
  constexpr size_t batch = 16;
  std::array<std::byte, batch * sizeof(fi_cq_tagged_entry)> entries;
  std::array<fi_addr_t, batch> sources;
  const ssize_t count = fi_cq_readfrom(cq, entries.data(), batch, sources.data());
  if (count == -FI_EAGAIN) return;
  if (count == -FI_EAVAIL) return completions.push_back(read_error(cq));
  if (count <= 0) abandon("fi_cq_readfrom gave " + std::to_string(count));
  for (ssize_t i = 0; i < count; ++i) {
    fi_cq_tagged_entry entry{};
    std::memcpy(&entry, &entries.at(i * entry_bytes_), entry_bytes_);
    completions.push_back({entry, sources.at(i)});
  }
}

void Endpoint::poll_all() {
  for (Endpoint* endpoint : open_endpoints) endpoint->poll();
}

// Polls the others too, since one of them may be the peer.
void Endpoint::step(Where where) {
  if (std::ranges::find(open_endpoints, this) == open_endpoints.end()) poll();
  poll_all();
  relax(where);
}

void Endpoint::poll_for(Clock::duration time, Where where) {
  const auto end = Clock::now() + time;
  poll_until([&] { return Clock::now() >= end; }, where);
  poll();
}

Completion Endpoint::next(Where where) {
  poll_until([&] { return !completions.empty(); }, where);
  Completion oldest = std::move(completions.front());
  completions.pop_front();
  return oldest;
}

Completion Endpoint::result(const void* context, Where where) {
  for (size_t i = 0;; ++i) {
    poll_until([&] { return i < completions.size(); }, where);
    if (completions[i].op_context != context) continue;
    Completion found = std::move(completions[i]);
    completions.erase(completions.begin() + static_cast<ptrdiff_t>(i));
    return found;
  }
}

Completion Endpoint::complete(const void* context, Where where) {
  Completion completion = result(context, where);
  if (completion.err != 0) abandon(describe(completion), where);
  return completion;
}

void Endpoint::complete_all(size_t count, Where where) {
  for (size_t i = 0; i < count; ++i) {
    if (const Completion completion = next(where); completion.err != 0) abandon(describe(completion), where);
  }
}

void Endpoint::start_send(fi_addr_t peer, std::span<const uint8_t> bytes, uint64_t tag, Where where) {
  post([&] { return fi_tsend(ep, bytes.data(), bytes.size(), nullptr, peer, tag, context_of(bytes)); },
       where);
}

void Endpoint::start_receive(fi_addr_t peer, std::span<uint8_t> bytes, uint64_t tag, Where where) {
  post([&] { return fi_trecv(ep, bytes.data(), bytes.size(), nullptr, peer, tag, 0, bytes.data()); }, where);
}

void Endpoint::start_write(fi_addr_t peer, std::span<const uint8_t> bytes, Target target, Where where) {
  const iovec local{context_of(bytes), bytes.size()};
  const fi_rma_iov remote{target.address, bytes.size(), target.key};
  const fi_msg_rma message{&local, nullptr, 1, peer, &remote, 1, context_of(bytes), 0};
  post([&] { return fi_writemsg(ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE); }, where);
}

void Endpoint::start_read(fi_addr_t peer, std::span<uint8_t> bytes, Target target, Where where) {
  const iovec local{bytes.data(), bytes.size()};
  const fi_rma_iov remote{target.address, bytes.size(), target.key};
  const fi_msg_rma message{&local, nullptr, 1, peer, &remote, 1, bytes.data(), 0};
  post([&] { return fi_readmsg(ep, &message, FI_COMPLETION); }, where);
}

void Endpoint::send(fi_addr_t peer, std::span<const uint8_t> bytes, uint64_t tag, Where where) {
  start_send(peer, bytes, tag, where);
  complete(bytes.data(), where);
}

Completion Endpoint::receive(fi_addr_t peer, std::span<uint8_t> bytes, uint64_t tag, Where where) {
  start_receive(peer, bytes, tag, where);
  return complete(bytes.data(), where);
}

int Endpoint::write(fi_addr_t peer, std::span<const uint8_t> bytes, Target target, Where where) {
  start_write(peer, bytes, target, where);
  return result(bytes.data(), where).err;
}

int Endpoint::read(fi_addr_t peer, std::span<uint8_t> bytes, Target target, Where where) {
  start_read(peer, bytes, target, where);
  return result(bytes.data(), where).err;
}

fi_pinion_endpoint_stats Endpoint::stats() const {
  fi_pinion_endpoint_stats counts{};
  must(home->ops->endpoint_stats(ep, &counts, sizeof counts));
  return counts;
}

fi_pinion_link_stats Endpoint::link_stats() const {
  return link_stats(over_verbs() ? FI_PINION_LINK_VERBS : FI_PINION_LINK_LOCAL);
}

fi_pinion_link_stats Endpoint::link_stats(fi_pinion_link link) const {
  fi_pinion_link_stats counts{};
  must(home->ops->link_stats(ep, link, &counts, sizeof counts));
  return counts;
}

std::string Endpoint::census() const {
  std::ostringstream lines;
  const auto add_line = [](const fi_pinion_request* request, void* out) {
    *static_cast<std::ostringstream*>(out)
        << request->kind << " of " << request->length << " bytes, peer " << request->peer << ", "
        << request->state << ", waiting for " << request->waiting_for
        << (request->leaked != 0 ? ", leaked\n" : "\n");
  };
  home->ops->census(ep, add_line, &lines);
  return lines.str();
}

std::string Endpoint::describe_all() {
  std::string text;
  for (const Endpoint* endpoint : std::exchange(open_endpoints, {})) {
    const fi_pinion_endpoint_stats counts = endpoint->stats();
    text += "endpoint " + endpoint->name().port() + ": " + std::to_string(counts.received_messages) +
            " received, " + std::to_string(counts.unexpected_messages) + " unexpected, " +
            std::to_string(counts.live_requests) + " live\n" + endpoint->census().substr(0, 600);
    if (!endpoint->completions.empty()) text += "unread " + describe(endpoint->completions[0]) + "\n";
  }
  return text;
}

}  // namespace pinion::test
