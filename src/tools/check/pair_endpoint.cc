#include "tools/check/pair_endpoint.h"

#include <fmt/core.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <sys/socket.h>

#include <array>
#include <boost/algorithm/hex.hpp>

#include "base/os/pages.h"
#include "base/os/system.h"
#include "tools/files.h"
#include "tools/text.h"

namespace pinion::check {
namespace {

constexpr uint64_t tag = 1;
// With these, a region's key is the adapter's own.
constexpr int mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

}  // namespace

Bytes allocate_pages(size_t bytes) {
  void* pages = map_pages(bytes);
  if (pages == nullptr) cannot("map a buffer");
  return {static_cast<std::byte*>(pages), bytes};
}

PairEndpoint::PairEndpoint(const Order& order, Connection& partner)
    : partner_(partner),
      first_(order.first),
      timeout_ns_(order.timeout_ns),
      trial_(find_provider(fi_version(), FI_TAGGED | FI_RMA | FI_ATOMIC, mr_mode)) {
  fi_av_attr av_attr{.type = FI_AV_TABLE};
  fi_cq_attr cq_attr{.format = FI_CQ_FORMAT_CONTEXT};
  fid_domain* domain = trial_.domain.get();
  av_ = open_object<fid_av>("fi_av_open", fi_av_open, domain, &av_attr);
  cq_ = open_object<fid_cq>("fi_cq_open", fi_cq_open, domain, &cq_attr);
  ep_ = open_object<fid_ep>("fi_endpoint", fi_endpoint, domain, trial_.info.get());
  must_succeed(fi_ep_bind(ep_.get(), &av_->fid, 0), "fi_ep_bind");
  must_succeed(fi_ep_bind(ep_.get(), &cq_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  must_succeed(fi_enable(ep_.get()), "fi_enable");

  std::string name(sizeof(sockaddr_storage), '\0');
  size_t length = name.size();
  must_succeed(fi_getname(&ep_->fid, name.data(), &length), "fi_getname");
  boost::algorithm::unhex(exchange(boost::algorithm::hex(name))).copy(name.data(), name.size());
  if (fi_av_insert(av_.get(), name.data(), 1, &peer_, 0, nullptr) != 1)
    throw Failure(Fault::transfer, "the other side's address is of another family");
}

std::string PairEndpoint::monitor() const {
  fi_pinion_cache_stats stats{};
  return trial_.ops->cache_stats(trial_.domain.get(), &stats, sizeof stats) == 0 ? stats.monitor : "";
}

uint64_t PairEndpoint::messages_on(fi_pinion_link link) const {
  fi_pinion_link_stats stats{};
  must_succeed(trial_.ops->link_stats(ep_.get(), link, &stats, sizeof stats), "link_stats");
  return stats.messages;
}

// The coordinator ends a test whose other side never answers.
std::string PairEndpoint::exchange(const std::string& text) {
  partner_.send({"say", text});
  while (partner_.is_open()) {
    if (const std::optional<Message> answer = partner_.receive_by(now_ns() + 1)) return answer->back();
    progress();
  }
  throw Failure(Fault::stopped, partner_gone);
}

RegionPair PairEndpoint::share(size_t bytes) {
  RegionPair regions{.own = allocate_pages(bytes)};
  regions.registration =
      open_object<fid_mr>("fi_mr_reg", fi_mr_reg, trial_.domain.get(), regions.own.data(), bytes,
                          FI_REMOTE_READ | FI_REMOTE_WRITE, 0, random_u64() >> 33, 0);
  const bool by_address = (trial_.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  const uintptr_t address = by_address ? reinterpret_cast<uintptr_t>(regions.own.data()) : 0;
  regions.remote_address = first_number(exchange(std::to_string(address))).value_or(0);
  regions.remote_key =
      first_number(exchange(std::to_string(fi_mr_key(regions.registration.get())))).value_or(0);
  return regions;
}

void PairEndpoint::post(const char* call, const auto& operation) {
  last_progress_ns_ = now_ns();
  ssize_t result = 0;
  while ((result = operation()) == -FI_EAGAIN) {
    progress();
    check_clock();
  }
  if (result < 0)
    throw Failure(Fault::transfer, fmt::format("{}: {}", call, fi_strerror(static_cast<int>(-result))));
  ++pending_;
}

void PairEndpoint::send(Bytes buffer) {
  post("fi_tsend",
       [&] { return fi_tsend(ep_.get(), buffer.data(), buffer.size(), nullptr, peer_, tag, this); });
}

void PairEndpoint::receive(Bytes buffer) {
  post("fi_trecv", [&] {
    return fi_trecv(ep_.get(), buffer.data(), buffer.size(), nullptr, FI_ADDR_UNSPEC, tag, 0, this);
  });
}

void PairEndpoint::write(Bytes buffer, const RegionPair& regions) {
  const iovec local{buffer.data(), buffer.size()};
  const fi_rma_iov remote{regions.remote_address, buffer.size(), regions.remote_key};
  const fi_msg_rma message{.msg_iov = &local,
                           .iov_count = 1,
                           .addr = peer_,
                           .rma_iov = &remote,
                           .rma_iov_count = 1,
                           .context = this};
  post("fi_writemsg", [&] { return fi_writemsg(ep_.get(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE); });
}

void PairEndpoint::read(Bytes buffer, const RegionPair& regions) {
  post("fi_read", [&] {
    return fi_read(ep_.get(), buffer.data(), buffer.size(), nullptr, peer_, regions.remote_address,
                   regions.remote_key, this);
  });
}

void PairEndpoint::fetch_add(uint64_t* words, const RegionPair& regions) {
  post("fi_fetch_atomic", [&] {
    return fi_fetch_atomic(ep_.get(), &words[0], 1, nullptr, &words[2], nullptr, peer_,
                           regions.remote_address, regions.remote_key, FI_UINT64, FI_SUM, this);
  });
}

void PairEndpoint::compare_swap(uint64_t* words, const RegionPair& regions) {
  post("fi_compare_atomic", [&] {
    return fi_compare_atomic(ep_.get(), &words[0], 1, nullptr, &words[1], nullptr, &words[2], nullptr, peer_,
                             regions.remote_address, regions.remote_key, FI_UINT64, FI_CSWAP, this);
  });
}

std::string PairEndpoint::poll_queue() {
  std::array<fi_cq_entry, 16> entries;
  const ssize_t count = fi_cq_read(cq_.get(), entries.data(), entries.size());
  if (count == -FI_EAGAIN && yields_) sched_yield();
  if (count == -FI_EAGAIN) return {};
  last_progress_ns_ = now_ns();
  if (count != -FI_EAVAIL) {
    must_succeed(count, "fi_cq_read");
    pending_ -= static_cast<size_t>(count);
    return {};
  }
  fi_cq_err_entry error{};
  must_succeed(fi_cq_readerr(cq_.get(), &error, 0), "fi_cq_readerr");
  --pending_;
  return fi_cq_strerror(cq_.get(), error.prov_errno, error.err_data, nullptr, 0);
}

void PairEndpoint::progress() {
  if (const std::string error = poll_queue(); !error.empty()) throw Failure(Fault::transfer, error);
}

void PairEndpoint::check_clock() {
  if (now_ns() - last_progress_ns_ > timeout_ns_)
    throw Failure(Fault::transfer, "nothing completed within " + duration_text(timeout_ns_));
}

void PairEndpoint::wait() {
  while (pending_ > 0) {
    progress();
    check_clock();
  }
}

bool PairEndpoint::wait_for_refusal() {
  while (pending_ > 0) {
    if (!poll_queue().empty()) return true;
    check_clock();
  }
  return false;
}

}  // namespace pinion::check
