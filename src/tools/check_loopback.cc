// A real transfer between two children of the doctor.
#include <fmt/core.h>
#include <poll.h>
#include <rdma/fi_cm.h>
#include <sched.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "base/error.h"
#include "base/os/system.h"
#include "tools/doctor_report.h"
#include "tools/probe.h"
#include "tools/text.h"
#include "tools/trial_domain.h"

namespace pinion {
namespace {

// One for each way that a message travels: eager, in segments and by rendezvous.
constexpr std::array<size_t, 3> message_sizes{8, size_t{12} << 10, size_t{1} << 20};
constexpr uint64_t timeout_ns = 30 * second_ns;
constexpr const char* partner_gone = "the other end gave up";

class LoopbackEnd {
 public:
  // `channel` is a packet socket whose other end the partner holds.
  explicit LoopbackEnd(int channel) : channel_(channel) {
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
    if (fi_av_insert(av_.get(), exchange(name).data(), 1, &partner_, 0, nullptr) != 1) {
      throw Error(FI_EINVAL, "fi_av_insert refused the other end's address");
    }
  }

  void swap_messages(size_t length) {
    outgoing_.resize(length);
    for (size_t i = 0; i < length; ++i) outgoing_[i] = static_cast<char>(i % 251 + 1);
    incoming_.assign(length, '\0');
    post("fi_recv",
         [&] { return fi_recv(ep_.get(), incoming_.data(), length, nullptr, FI_ADDR_UNSPEC, this); });
    post("fi_send", [&] { return fi_send(ep_.get(), outgoing_.data(), length, nullptr, partner_, this); });
    while (pending_ > 0) progress();
    if (incoming_ != outgoing_)
      throw Error(FI_EIO, "a message of " + bytes_text(length) + " arrived damaged");
  }

  [[nodiscard]] uint64_t messages_on(fi_pinion_link link) const {
    fi_pinion_link_stats stats{};
    must_succeed(trial_.ops->link_stats(ep_.get(), link, &stats, sizeof stats), "link_stats");
    return stats.messages;
  }

  // Returns the partner's text, and keeps the endpoint going until it comes.
  std::string exchange(const std::string& text) {
    if (send(channel_, text.data(), text.size(), MSG_NOSIGNAL) < 0) throw Error(errno, partner_gone);
    for (pollfd readable{channel_, POLLIN}; poll(&readable, 1, 1) <= 0;) progress();
    std::string answer(text.size(), '\0');
    if (recv(channel_, answer.data(), answer.size(), 0) <= 0) throw Error(ECONNRESET, partner_gone);
    return answer;
  }

 private:
  void post(const char* call, const auto& operation) {
    ssize_t result = 0;
    while ((result = operation()) == -FI_EAGAIN) progress();
    must_succeed(result, call);
    ++pending_;
  }

  void progress() {
    fi_cq_entry entry{};
    const ssize_t result = fi_cq_read(cq_.get(), &entry, 1);
    if (result == 1) {
      --pending_;
    } else if (result == -FI_EAVAIL) {
      fi_cq_err_entry failure{};
      must_succeed(fi_cq_readerr(cq_.get(), &failure, 0), "fi_cq_readerr");
      throw Error(failure.err, fi_cq_strerror(cq_.get(), failure.prov_errno, failure.err_data, nullptr, 0));
    } else if (result != -FI_EAGAIN) {
      must_succeed(result, "fi_cq_read");
    } else if (now_ns() > deadline_ns_) {
      throw Error(FI_ETIMEDOUT, "nothing completed within " + duration_text(timeout_ns));
    } else {
      sched_yield();  // a launcher binds both ends to one core
    }
  }

  int channel_;
  std::string outgoing_, incoming_;  // outlive the endpoint
  TrialDomain trial_;
  FabricObject<fid_av> av_;
  FabricObject<fid_cq> cq_;
  FabricObject<fid_ep> ep_;
  fi_addr_t partner_ = FI_ADDR_NOTAVAIL;
  int pending_ = 0;
  uint64_t deadline_ns_ = now_ns() + timeout_ns;
};

std::string run_end(int channel, LinkChoice link) {
  const bool verbs = link == LinkChoice::verbs;
  set_variable("FI_PINION_LINK", verbs ? "verbs" : "local");
  if (!verbs) set_variable("FI_PINION_DEVICE", nullptr);
  LoopbackEnd end(channel);
  for (const size_t length : message_sizes) end.swap_messages(length);
  end.exchange("done");
  if (end.messages_on(verbs ? FI_PINION_LINK_VERBS : FI_PINION_LINK_LOCAL) != message_sizes.size()) {
    throw Error(FI_EOTHER, "the messages took another link");
  }
  return {};
}

ProbeResult run_both_ends(LinkChoice link) {
  std::array<int, 2> sockets{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets.data()) != 0) {
    return {false, fmt::format("socketpair: {}", error_text(errno))};
  }
  std::array channels{FileDescriptor(sockets[0]), FileDescriptor(sockets[1])};
  const auto end = [&channels, link](size_t own) {
    return [&channels, link, own] {
      channels.at(1 - own).reset();
      return run_end(channels.at(own).get(), link);
    };
  };
  Probe first(end(0));
  Probe second(end(1));
  channels = {};
  const ProbeResult one = first.wait();
  if (!one.ok && one.text != partner_gone) return one;
  return second.wait();
}

}  // namespace

void check_loopback(LinkChoice link, DoctorReport& report) {
  const bool verbs = link == LinkChoice::verbs;
  const char* way = verbs ? "verbs" : "shared memory";
  const ProbeResult result = run_both_ends(link);
  if (result.ok) {
    report.add(Severity::ok, "loopback",
               fmt::format("Two processes exchanged {} to {} intact over {}.",
                           bytes_text(message_sizes.front()), bytes_text(message_sizes.back()), way));
    return;
  }
  report.add(
      Severity::problem, "loopback", fmt::format("A transfer over {} failed: {}.", way, result.reason()),
      verbs ? "Cure any warning above first. If `rping` fails on this address too, the fault is in the "
              "driver or the network."
            : "Allow memfd_create and Unix sockets, and check `ulimit -n` and `ulimit -f`.");
}

}  // namespace pinion
