#include "tools/check/member.h"

#include <poll.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/os/system.h"
#include "network/networks.h"
#include "tools/check/trials.h"
#include "tools/doctor_report.h"
#include "tools/files.h"
#include "tools/probe.h"

namespace pinion::check {
namespace {

Rail rail_of(const fi_info& entry) {
  const char* driver = entry.nic->device_attr->driver;
  Rail rail{.name = entry.domain_attr->name,
            .bits_per_second = entry.nic->link_attr->speed,
            .software = driver == nullptr || std::strncmp(entry.domain_attr->name, "rxe", 3) == 0};
  const std::optional<Address> source = Address::from_sockaddr(entry.src_addr, entry.src_addrlen);
  for (const Interface& interface : node_interfaces()) {
    if (!source || !interface.address.same_ip(*source)) continue;
    rail.interface = without_label(interface.name);
    rail.subnet = Network{.subnet = subnet_of(interface)}.subnet_text();
  }
  return rail;
}

// Those of the network that a job would use.
std::vector<Rail> list_rails() {
  const FabricObject<fi_info> first = find_provider(fi_version());
  std::vector<Rail> rails;
  for (const fi_info* entry = first.get(); entry != nullptr; entry = entry->next) {
    if (entry->nic == nullptr || std::strcmp(entry->fabric_attr->name, first->fabric_attr->name) != 0)
      continue;
    if (std::ranges::count(rails, entry->domain_attr->name, &Rail::name) == 0)
      rails.push_back(rail_of(*entry));
  }
  std::ranges::sort(rails, {}, &Rail::name);
  return rails;
}

void examine_node(Member& member) {
  DoctorReport report;
  Settings settings;
  if (check_settings(settings, report)) check_devices({.interfaces = node_interfaces()}, settings, report);
  member.verbs_only = settings.link == LinkChoice::verbs;
  try {
    member.rails = list_rails();
  } catch (const Error& error) {
    if (report.count(Severity::problem) == 0) {
      report.add(Severity::problem, "provider",
                 std::string("libfabric does not offer Pinion (") + error.what() + ").",
                 "Run `pinion doctor` there, under the same launcher.");
    }
  }
  for (Finding& finding : report.findings) {
    // A job would get by without a port that was named, but the node is not as it should be.
    if (finding.topic == "device" && finding.severity == Severity::warning)
      finding.severity = Severity::problem;
    if (finding.severity >= Severity::warning) member.findings.push_back(finding);
  }
}

// The endpoints stay open until the outcome is on its way, or the other side would report our closing first.
[[noreturn]] void run_side(const Order& order, Connection& partner) {
  set_variable("FI_PINION_LINK", order.path == Path::Kind::local ? "local" : "verbs");
  if (order.path != Path::Kind::all_rails) set_variable("FI_PINION_DEVICE", order.interface.c_str());
  Outcome outcome;
  std::optional<PairEndpoint> endpoint, second_endpoint;
  try {
    endpoint.emplace(order, partner);
    if (order.depth >= Depth::data) {
      try_messages(*endpoint);
      try_rma(*endpoint);
      try_atomics(*endpoint);
    }
    measure_speed(*endpoint, outcome);
    if (order.path != Path::Kind::local) outcome.monitor = endpoint->monitor();
    if (order.depth == Depth::thorough) {
      measure_curve(*endpoint, outcome);
      try_replaced_pages(*endpoint);
      try_closed_key(*endpoint, order.first);
      try_closed_key(second_endpoint.emplace(order, partner), !order.first);
    }
    endpoint->meet();
  } catch (const Failure& failure) {
    outcome.fault = failure.fault;
    outcome.detail = failure.what();
  } catch (const std::exception& error) {
    outcome.fault = Fault::setup;
    outcome.detail = error.what();
  }
  partner.send(encode(outcome));
  _exit(0);
}

void await(std::initializer_list<const Connection*> connections, uint64_t deadline_ns) {
  std::vector<pollfd> watched;
  for (const Connection* each : connections) watched.push_back({each->descriptor(), POLLIN});
  poll(watched.data(), watched.size(), milliseconds_until(deadline_ns));
}

// Passes messages between the coordinator and the child that runs this side.
Outcome supervise(const Order& order, Connection& coordinator, uint64_t deadline_ns) {
  std::pair<Connection, Connection> ends = Connection::make_pair();
  Probe child([&]() -> std::string { run_side(order, ends.second); });
  ends.second.close();
  Connection& side = ends.first;
  for (bool stopped = false; coordinator.is_open() && now_ns() < deadline_ns;) {
    while (const std::optional<Message> message = coordinator.receive()) {
      stopped = message->front() != "say";
      if (stopped) break;
      side.send(*message);
    }
    while (const std::optional<Message> message = side.receive()) {
      std::optional<Outcome> outcome = decode_outcome(*message);
      if (outcome && outcome->fault == Fault::setup) {
        const std::string warnings = child.wait().warnings;
        if (!warnings.empty()) outcome->detail += " (" + warnings + ")";
      }
      if (outcome) return *outcome;
      coordinator.send(*message);
    }
    if (!side.is_open()) return {.fault = Fault::crash, .detail = child.wait().reason()};
    if (stopped) break;
    if (coordinator.is_open()) await({&coordinator, &side}, deadline_ns);
  }
  return {.fault = Fault::stopped};
}

}  // namespace

Member describe_self(uint32_t rank) {
  Member member{.rank = rank, .host = host_name()};
  std::pair<Connection, Connection> ends = Connection::make_pair();
  const ProbeResult result = Probe([&] {
                               examine_node(member);
                               ends.second.send(encode(Hello{.member = member}));
                               return std::string();
                             }).wait();
  if (const std::optional<Hello> hello = decode_hello(ends.first.receive().value_or(Message{""})))
    return hello->member;
  member.findings.push_back({Severity::problem, "provider",
                             "Listing the adapters failed: " + result.reason() + ".",
                             "Run `pinion doctor` there, and look for the driver's errors in `dmesg`."});
  return member;
}

Ending take_part(Connection& coordinator, uint64_t deadline_ns) {
  while (const std::optional<Message> message = coordinator.receive_by(deadline_ns)) {
    if (message->front() == "end" && message->size() == 3) return {(*message)[1] == "0", (*message)[2]};
    // Anything else is left over from a test that has ended here.
    if (const std::optional<Order> order = decode_order(*message))
      coordinator.send(encode(supervise(*order, coordinator, deadline_ns)));
  }
  throw Error(ECONNRESET, "the check's first process has gone, or cannot be reached, and gave no verdict");
}

}  // namespace pinion::check
