// One forked rank of a job: how it waits, and how it talks to the others without the provider.
#pragma once

#include <chrono>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace pinion::test {

using Clock = std::chrono::steady_clock;

// The caller's place, so that a failure inside a helper points at the test.
struct Where {
  Where(const char* file_name = __builtin_FILE(), int line_number = __builtin_LINE())
      : file(file_name), line(line_number) {}
  const char* file;
  int line;
};

// Fails the test, prints the census and ends every rank.
[[noreturn]] void abandon(const std::string& reason, Where where = {});
// Abandons the test unless `result` is 0.
void must(long result, Where where = {});

// Call once in each round of a polling loop, from any thread. It shares the core with the other ranks, and
// abandons the test at its deadline.
void relax(Where where = {});

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}
std::string read_whole(int fd);
std::vector<std::string> warnings_in(const std::string& output);
size_t resident_bytes();
size_t open_descriptors();

// Whether a rank polls its endpoints while it waits.
enum class Progress : bool { no, yes };

class Process {
 public:
  Process(int own_rank, int rank_count) : rank(own_rank), size(rank_count) {}

  // Ranks that were killed or have ended take no part in these two. A rank that polls here may serve what a
  // faster one starts afterwards, so a baseline is read before a barrier, not after it.
  static void barrier(Progress progress = Progress::yes, Where where = {}) { gather({}, progress, where); }
  template <class T>
  std::vector<T> exchange(const T& own, Progress progress = Progress::yes, Where where = {}) const {
    const std::string all = gather(bytes_of(own), progress, where);
    std::vector<T> values(size);
    std::memcpy(static_cast<void*>(values.data()), all.data(), size * sizeof(T));
    return values;
  }

  // An ordered channel to each other rank.
  template <class T = char>
  static void tell(int peer, const T& value = {}) {
    relay(peer, bytes_of(value));
  }
  template <class T = char>
  static T hear(int peer, Progress progress = Progress::yes, Where where = {}) {
    T value{};
    std::memcpy(static_cast<void*>(&value), relayed(peer, sizeof value, progress, where).data(),
                sizeof value);
    return value;
  }
  static bool has_news(int peer);  // whether hear would return at once

  // Each returns once the signal has taken effect.
  static void kill(int peer);
  static void stop(int peer);
  static void resume(int peer);
  [[noreturn]] static void await_death(Progress progress = Progress::no, Where where = {});

  // What this rank has printed so far.
  static std::string output();
  static std::vector<std::string> warnings() { return warnings_in(output()); }

  const int rank;
  const int size;

 private:
  template <class T>
  static std::string bytes_of(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }
  static std::string gather(const std::string& own, Progress progress, Where where);
  static void relay(int peer, const std::string& bytes);
  static std::string relayed(int peer, size_t length, Progress progress, Where where);
};

}  // namespace pinion::test
