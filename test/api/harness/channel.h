// What passes between the parent of a job and its ranks. Private to the harness.
#pragma once

#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <functional>
#include <optional>
#include <string>

namespace pinion::test {

class Process;

enum class NoteKind : int { failure, skip, operations, device_buffers, gather, relay, signal };

struct Note {
  NoteKind kind;
  int rank = 0;
  int number = 0;  // a failure's line, or a signal
  std::string text;
};

inline bool write_note(int socket, const Note& note, int flags = 0) {
  const std::array<int, 3> head{static_cast<int>(note.kind), note.rank, note.number};
  std::string packet(reinterpret_cast<const char*>(head.data()), sizeof head);
  packet += note.text;
  while (::send(socket, packet.data(), packet.size(), flags | MSG_NOSIGNAL) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

// Never blocks.
inline std::optional<Note> read_note(int socket) {
  std::array<int, 3> head{};
  const ssize_t length = ::recv(socket, nullptr, 0, MSG_DONTWAIT | MSG_PEEK | MSG_TRUNC);
  if (length < static_cast<ssize_t>(sizeof head)) return std::nullopt;
  std::string packet(static_cast<size_t>(length), '\0');
  if (::recv(socket, packet.data(), packet.size(), MSG_DONTWAIT) != length) return std::nullopt;
  std::memcpy(head.data(), packet.data(), sizeof head);
  return Note{static_cast<NoteKind>(head[0]), head[1], head[2], packet.substr(sizeof head)};
}

// In memory that all ranks share, so that a rank which is polling learns that the job has ended.
struct JobState {
  std::chrono::steady_clock::time_point deadline;
  std::atomic<bool> failed{false};
  std::atomic<bool> skipped{false};
};

struct Seat {
  int rank;
  int size;
  int socket;
  JobState* state;
};

[[noreturn]] void run_child(const Seat& seat, const std::function<void(Process&)>& body);
void count_operations(uint64_t count);
void note_device_buffers(bool met_by_provider);

}  // namespace pinion::test
