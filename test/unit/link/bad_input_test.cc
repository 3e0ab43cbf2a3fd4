// A malformed handshake or ring ends that connection and nothing else.
#include <fcntl.h>
#include <sys/socket.h>

#include <cstring>

#include "link/local/doorbell.h"
#include "link/local/handshake.h"
#include "link/local/ring.h"
#include "link/local/shared_memory.h"
#include "observe/log.h"
#include "test/unit/link/link_fixture.h"

namespace pinion::test {
namespace {

using namespace pinion::local;

// Speaks the handshake by hand, from a port that it holds.
struct HandMadePeer {
  explicit HandMadePeer(uint16_t target) : socket(dial_name(loopback(target))) {}

  void say(const Handshake& handshake) const {
    send_handshake(socket.get(), handshake, std::array{endpoint_fd.get(), connection_fd.get()});
  }
  [[nodiscard]] Received answer() const {
    EXPECT_TRUE(is_readable(socket.get(), 20'000));
    return receive_handshake(socket.get()).value();
  }

  LinkSet port_holder = open_links(loopback(0), nullptr, {.link = LinkChoice::verbs});
  Handshake hello{.pid = getpid(), .name = port_holder.name};
  FileDescriptor socket;
  FileDescriptor endpoint_fd = create_shared_memory("test", sizeof(EndpointMemory));
  FileDescriptor connection_fd = create_shared_memory("test", sizeof(ConnectionMemory));
};

class BadInput : public ::testing::Test {
 protected:
  void TearDown() override {
    bystander.send(to_victim, pattern(8, 9));
    EXPECT_EQ(victim.receive(), pattern(8, 9));
    Endpoint newcomer;
    newcomer.connect(victim.port());
  }

  void expect_refusal(const std::function<void(HandMadePeer&)>& greet) {
    const uint64_t warnings = warning_count();
    HandMadePeer peer(victim.port());
    greet(peer);
    EXPECT_EQ(peer.answer().handshake.step, Step::refused);
    EXPECT_EQ(warning_count(), warnings + 1);
  }

  void expect_abort(const std::function<void(ConnectionMemory&, Channel&)>& corrupt) {
    HandMadePeer peer(victim.port());
    peer.say(peer.hello);
    const Received welcome = peer.answer();
    ASSERT_TRUE(victim.until([&] { return victim.channels.contains(peer.hello.name.port); }));
    victim.closed.clear();
    corrupt(*map_shared<ConnectionMemory>(peer.connection_fd), *victim.channels[peer.hello.name.port]);
    ring_doorbell(map_shared<EndpointMemory>(welcome.endpoint_memory)->doorbell,
                  welcome.handshake.doorbell_slot);
    ASSERT_TRUE(victim.until([&] { return !victim.closed.empty(); }));
    EXPECT_EQ(victim.closed[0].error, FI_ECONNABORTED);
    victim.packets.clear();
  }

  Endpoint victim, bystander;
  Channel& to_victim = bystander.connect(victim.port());
};

TEST_F(BadInput, MalformedHandshakesAreRefusedWithOneWarning) {
  for (const size_t length : {1, 5, 6, 43, 44, 45, 4000}) {
    expect_refusal(
        [&](HandMadePeer& peer) { send(peer.socket.get(), pattern(length, 1).data(), length, 0); });
  }
  const std::function<void(Handshake&)> faults[] = {
      [](Handshake& hello) { ++hello.version; },
      [](Handshake& hello) { hello.step = Step::welcome; },
      [](Handshake& hello) { hello.doorbell_slot = max_connections; },
      [](Handshake& hello) { hello.name.family = AF_UNIX; },
      [&](Handshake& hello) { hello.name.port = victim.port(); },
  };
  for (const auto& fault : faults) {
    expect_refusal([&](HandMadePeer& peer) {
      fault(peer.hello);
      peer.say(peer.hello);
    });
  }
}

TEST_F(BadInput, MissingShortOrUnsealedMemoryIsRefused) {
  expect_refusal([](HandMadePeer& peer) { send_handshake(peer.socket.get(), peer.hello); });
  expect_refusal([](HandMadePeer& peer) {
    peer.endpoint_fd = create_shared_memory("short", 4096);
    peer.say(peer.hello);
  });
  expect_refusal([](HandMadePeer& peer) {
    peer.connection_fd.reset(memfd_create("unsealed", 0));
    ASSERT_EQ(ftruncate(peer.connection_fd.get(), sizeof(ConnectionMemory)), 0);
    peer.say(peer.hello);
  });
}

TEST_F(BadInput, SilentSocketsAreBounded) {
  std::vector<FileDescriptor> silent;
  for (int i = 0; i < 140; ++i) silent.push_back(dial_name(loopback(victim.port())));
  EXPECT_TRUE(is_readable(silent.front().get(), 20'000)) << "the oldest was not dropped";
}

TEST_F(BadInput, AnAnswerOfAnotherVersionIsNamed) {
  LinkSet reserved = open_links(loopback(0), nullptr, {});
  reserved.links.clear();
  const FileDescriptor listener = bind_name(reserved.name);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  ASSERT_NE(victim.link->connect(reserved.name), nullptr);
  const FileDescriptor socket(accept(listener.get(), nullptr, nullptr));
  send_handshake(socket.get(), {.version = 77, .step = Step::refused, .name = reserved.name});
  ASSERT_TRUE(victim.until([&] { return !victim.closed.empty(); }));
  EXPECT_EQ(victim.closed[0].error, FI_ECONNABORTED);
  EXPECT_NE(victim.closed[0].reason.find("version 77"), std::string::npos) << victim.closed[0].reason;
}

TEST_F(BadInput, ABusyListenerIsDialledAgain) {
  LinkSet reserved = open_links(loopback(0), nullptr, {});
  reserved.links.clear();
  const FileDescriptor listener = bind_name(reserved.name);
  ASSERT_EQ(listen(listener.get(), 0), 0);
  const FileDescriptor in_backlog = dial_name(reserved.name);
  ASSERT_NE(victim.link->connect(reserved.name), nullptr);
  EXPECT_TRUE(victim.link->needs_tick());
  ASSERT_TRUE(FileDescriptor(accept(listener.get(), nullptr, nullptr)));
  EXPECT_TRUE(victim.until([&] { return is_readable(listener.get()); }));
  EXPECT_TRUE(victim.closed.empty());
}

TEST_F(BadInput, MalformedRingEntriesEndTheConnection) {
  const std::vector<EntryHeader> cases[] = {
      {{stamp_at(0), max_packet_bytes + 1, 0}},
      {{stamp_at(0), 8, pool_blocks}},
      {{stamp_at(0), 0, EntryHeader::wrap}},
      {{stamp_at(0), 8000, EntryHeader::in_ring}, {stamp_at(lines_for(8000)), 8000, EntryHeader::in_ring}},
  };
  for (const auto& headers : cases) {
    expect_abort([&](ConnectionMemory& memory, Channel& /*channel*/) {
      for (const EntryHeader& header : headers)
        memory.dialler.outgoing.lines[header.stamp >> 1].header = header;
    });
  }
}

TEST_F(BadInput, AnImpossibleReadPositionEndsTheConnection) {
  expect_abort([](ConnectionMemory& memory, Channel& channel) {
    memory.acceptor.outgoing.consumed = 100'000;
    for (size_t sent = 0; Endpoint::try_send(channel, pattern(8, 1));) ASSERT_LE(++sent, ring_lines);
  });
}

TEST(OtherUser, IsRefusedInBothDirections) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  Child other([](Pipe& parent) {
    const bool changed = setuid(65534) == 0;
    parent.put(changed ? 1 : 0);
    if (!changed) return;
    const Endpoint endpoint;
    parent.put(endpoint.port());
    HandMadePeer peer(parent.get());  // skips the dialler's own check
    peer.say(peer.hello);
    const Received answer = peer.answer();
    EXPECT_EQ(answer.handshake.step, Step::refused);
    EXPECT_FALSE(answer.endpoint_memory);
  });
  if (other.get() == 0) GTEST_SKIP() << "this user namespace has no other user";
  Endpoint endpoint;
  ASSERT_NE(endpoint.link->connect(loopback(other.get())), nullptr);
  ASSERT_TRUE(endpoint.until([&] { return !endpoint.closed.empty(); }));
  EXPECT_EQ(endpoint.closed[0].error, FI_ECONNREFUSED);
  EXPECT_NE(endpoint.closed[0].reason.find("user 65534"), std::string::npos);
  other.put(endpoint.port());
  EXPECT_TRUE(other.succeeds());
  endpoint.progress();
  EXPECT_EQ(endpoint.opened, 0U);
}

TEST(Ring, OldPayloadIsNeverTakenForAnEntry) {
  const auto ring = std::make_unique<local::Ring>();
  const auto pool = std::make_unique<std::array<Block, pool_blocks>>();
  RingWriter writer(*ring);
  RingReader reader(*ring, *pool);
  std::span<const std::byte> packet;
  for (uint32_t round = 0; round < 2000; ++round) {
    const uint32_t lines = 1 + (round % 7);
    ASSERT_TRUE(writer.refresh_consumed());
    if (writer.wrap_for(lines)) {
      ASSERT_EQ(reader.next(packet), RingReader::Found::wrap);
    }
    ASSERT_TRUE(writer.fits(lines));
    // Each further line begins with the header that will be expected there on the next lap.
    for (uint32_t line = 1; line < lines; ++line) {
      const EntryHeader forged{stamp_at(writer.position() + line + ring_lines), 8, EntryHeader::in_ring};
      std::memcpy(writer.packet() + (line * line_bytes) - sizeof forged, &forged, sizeof forged);
    }
    writer.publish(lines, (lines * line_bytes) - sizeof(EntryHeader), EntryHeader::in_ring);
    ASSERT_EQ(reader.next(packet), RingReader::Found::packet);
    ASSERT_EQ(reader.next(packet), RingReader::Found::nothing);
    reader.release();
  }
}

}  // namespace
}  // namespace pinion::test
