// A real transfer between two children of the doctor.
#include <fmt/core.h>

#include <array>

#include "base/error.h"
#include "base/os/system.h"
#include "tools/check/pair_endpoint.h"
#include "tools/doctor_report.h"
#include "tools/probe.h"
#include "tools/text.h"

namespace pinion {
namespace {

// One for each way that a message travels: eager, in segments and by rendezvous.
constexpr std::array<size_t, 3> message_sizes{8, size_t{12} << 10, size_t{1} << 20};
constexpr uint64_t timeout_ns = 30 * second_ns;

void swap_messages(check::PairEndpoint& endpoint, size_t length) {
  const check::Bytes outgoing = check::allocate_pages(length), incoming = check::allocate_pages(length);
  for (size_t i = 0; i < length; ++i) outgoing[i] = static_cast<std::byte>(i % 251 + 1);
  endpoint.receive(incoming);
  endpoint.send(outgoing);
  endpoint.wait();
  if (!std::ranges::equal(incoming, outgoing))
    throw Error(FI_EIO, "a message of " + bytes_text(length) + " arrived damaged");
}

std::string run_end(check::Connection& partner, LinkChoice link) {
  const bool verbs = link == LinkChoice::verbs;
  set_variable("FI_PINION_LINK", verbs ? "verbs" : "local");
  if (!verbs) set_variable("FI_PINION_DEVICE", nullptr);
  check::PairEndpoint endpoint({.timeout_ns = timeout_ns}, partner);
  endpoint.yield_while_waiting();  // a launcher binds both ends to one core
  for (const size_t length : message_sizes) swap_messages(endpoint, length);
  endpoint.meet();
  if (endpoint.messages_on(verbs ? FI_PINION_LINK_VERBS : FI_PINION_LINK_LOCAL) != message_sizes.size()) {
    throw Error(FI_EOTHER, "the messages took another link");
  }
  return {};
}

ProbeResult run_both_ends(LinkChoice link) try {
  std::pair<check::Connection, check::Connection> ends = check::Connection::make_pair();
  Probe first([&] {
    ends.second.close();
    return run_end(ends.first, link);
  });
  ends.first.close();
  Probe second([&] { return run_end(ends.second, link); });
  ends.second.close();
  const ProbeResult one = first.wait();
  return one.ok || one.text == check::partner_gone ? second.wait() : one;
} catch (const Error& error) {
  return {false, error.what()};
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
