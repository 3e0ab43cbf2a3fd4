#include "test/unit/link/link_fixture.h"

#include <dirent.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <stdexcept>

#include "base/os/system.h"

namespace pinion::test {
namespace {

constexpr int patience_ms = 20'000;

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

}  // namespace

Address loopback(uint16_t port) { return {.ip = {127, 0, 0, 1}, .port = port, .family = AF_INET}; }

Bytes pattern(size_t length, uint32_t seed) {
  Bytes bytes(length);
  std::byte* data = bytes.data();
  for (size_t at = 0; at < length; at += sizeof seed) {
    seed = (seed * 1664525) + 1013904223;
    std::memcpy(data + at, &seed, length - at < sizeof seed ? length - at : sizeof seed);
  }
  return bytes;
}

bool eventually(const std::function<bool()>& done) {
  const uint64_t deadline = now_ns() + (patience_ms * millisecond_ns);
  for (size_t round = 1; !done(); ++round) {
    if (now_ns() > deadline) return false;
    if (round % 64 == 0) pause_briefly();
  }
  return true;
}

bool is_readable(int fd, int wait_ms) {
  pollfd readable{.fd = fd, .events = POLLIN};
  return poll(&readable, 1, wait_ms) > 0;
}

size_t open_descriptors() {
  DIR* folder = opendir("/proc/self/fd");
  size_t count = 0;
  while (readdir(folder) != nullptr) ++count;
  closedir(folder);
  return count;
}

Endpoint::Endpoint(LinkKind kind, uint16_t port) : Endpoint(loopback(port), kind) {}

Endpoint::Endpoint(const Address& name, LinkKind kind) : set_(open_links(name, nullptr, {})) {
  link = std::move(set_.links.at(static_cast<size_t>(kind)));
  link->start(*this, stats_);
}

void Endpoint::progress() {
  link->poll();
  if (const uint64_t now = now_ns(); std::exchange(ticked_ns_, now) != now) link->tick(now);
}

bool Endpoint::until(const std::function<bool()>& done) {
  return eventually([&] {
    if (done()) return true;
    progress();
    return false;
  });
}

Channel& Endpoint::connect(uint16_t peer_port) {
  if (!channels.contains(peer_port)) require(link->connect(loopback(peer_port)) != nullptr, "unreachable");
  require(until([&] { return channels.contains(peer_port); }), "the channel did not open");
  return *channels[peer_port];
}

Channel& Endpoint::accept() {
  require(until([&] { return !channels.empty(); }), "nobody connected");
  return *channels.begin()->second;
}

bool Endpoint::try_send(Channel& channel, const Bytes& packet, CommitOptions options) {
  std::byte* room = channel.room_for(packet.size());
  if (room == nullptr) return false;
  EXPECT_EQ(reinterpret_cast<uintptr_t>(room) % 8, 0U);
  std::copy(packet.begin(), packet.end(), room);
  channel.commit(packet.size(), options);
  return true;
}

void Endpoint::send(Channel& channel, const Bytes& packet) {
  require(until([&] { return try_send(channel, packet); }), "no room for a packet");
}

Bytes Endpoint::receive() {
  require(until([&] { return !packets.empty(); }), "no packet arrived");
  Bytes packet = std::move(packets.front());
  packets.pop_front();
  return packet;
}

RemoteBuffer Endpoint::expose(Channel& channel, const Bytes& buffer) {
  require(channel.expose(buffer.data(), buffer.size(), false, nullptr, last_exposure), "cannot expose");
  return {reinterpret_cast<uintptr_t>(buffer.data()), last_exposure.key};
}

int Endpoint::read(Channel& channel, Bytes& into, RemoteBuffer from) {
  for (size_t at = 0; at < into.size();) {
    transfers.clear();
    const ssize_t taken =
        channel.read(&into[at], into.size() - at, {from.address + at, from.key}, nullptr, at);
    if (taken < 0) return static_cast<int>(-taken);
    require(until([&] { return !transfers.empty(); }), "the read did not finish");
    EXPECT_EQ(transfers[0].first, at);
    if (transfers[0].second != 0) return transfers[0].second;
    at += taken;
  }
  return 0;
}

void Endpoint::on_opened(Channel& channel) noexcept {
  EXPECT_TRUE(channels.emplace(channel.peer_address.port, &channel).second) << "two channels to one peer";
  ++opened;
}

void Endpoint::on_packet(Channel& channel, const std::byte* packet, size_t bytes) noexcept {
  EXPECT_TRUE(channels.contains(channel.peer_address.port)) << "a packet outside the channel's life";
  packets.emplace_back(packet, packet + bytes);
  last_packet_end = reinterpret_cast<uintptr_t>(packet + bytes);
  if (after_packet) after_packet(channel);
}

void Endpoint::on_confirmed(Channel& /*channel*/, uint32_t count) noexcept { confirmed += count; }

void Endpoint::on_transfer(Channel& /*channel*/, uint64_t token, int error) noexcept {
  transfers.emplace_back(token, error);
}

void Endpoint::on_closed(Channel& channel, int error, std::string_view reason) noexcept {
  channels.erase(channel.peer_address.port);
  closed.push_back({error, std::string(reason), packets.size()});
}

void Pipe::put(uint64_t value) const {
  require(::send(socket.get(), &value, sizeof value, MSG_NOSIGNAL) == sizeof value,
          "the other side has gone");
}

uint64_t Pipe::get() const {
  uint64_t value = 0;
  require(
      is_readable(socket.get(), patience_ms) && recv(socket.get(), &value, sizeof value, 0) == sizeof value,
      "the other side said nothing");
  return value;
}

void Pipe::put_buffer(RemoteBuffer buffer) const {
  put(buffer.address);
  put(buffer.key);
}

RemoteBuffer Pipe::get_buffer() const { return {get(), get()}; }

Child::Child(const std::function<void(Pipe& parent)>& body) {
  int ends[2];
  require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0, "socketpair");
  FileDescriptor child_end(ends[1]);
  socket.reset(ends[0]);
  fflush(nullptr);
  pid_ = fork();
  require(pid_ >= 0, "fork");
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_PTRACER, getppid());
  socket = std::move(child_end);
  try {
    body(*this);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "in the child: " << error.what();
  }
  fflush(nullptr);
  _exit(::testing::Test::HasFailure() ? 1 : 0);
}

Child::~Child() { kill(); }

void Child::stop() const {
  ::kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void Child::resume() const { ::kill(pid_, SIGCONT); }

void Child::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

bool Child::succeeds() {
  int status = -1;
  if (!eventually([&] { return waitpid(pid_, &status, WNOHANG) == pid_; })) return false;
  pid_ = 0;
  return status == 0;
}

bool deny_system_call(long number, int error) {
  sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<uint32_t>(number), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<uint32_t>(error)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program{std::size(filter), filter};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

}  // namespace pinion::test
