// The fake driver's state. Device addresses have no access for the CPU: the bytes are in files, which other
// processes and the adapter can map. A misuse that a real driver might let pass ends the process.
#pragma once

#include <chrono>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "test/gpu/fake/controls.h"
#include "test/gpu/program_api.h"

namespace pinion::cuda {

using Clock = std::chrono::steady_clock;

// The bytes of an allocation. Whoever else maps them holds a shared lock on the file.
struct Physical {
  Physical(int file, size_t size);
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical();

  int fd;
  size_t bytes;
  std::byte* data;
  int device = 0;
};

struct Mapping {
  enum class Kind : uint8_t { ordinary, managed, pooled, virtual_chunk, imported };

  Kind kind;
  size_t bytes;
  std::shared_ptr<Physical> physical;
  Context context;
  uint64_t id;
  bool sync_memops = false;
  Pointer exported_base = 0;  // of an import, with its owner
  int owner = 0;
};

struct Copy {
  Pointer into, from;
  size_t bytes;
  std::vector<std::byte> staged;  // of a copy from pageable memory that has returned
  Clock::time_point began = Clock::now();
};

struct OpaqueStream {
  Context context = nullptr;
  bool blocking = true;  // it waits for the default stream
  std::deque<Copy> copies;
  uint64_t started = 0;
  unsigned queries = 0;  // since a copy last finished
  Result error = success;
};

struct OpaqueEvent {
  Context context;
  Stream stream = nullptr;
  uint64_t copies = 0;  // of its stream, that come before it
};

struct OpaqueContext {
  int device = 0;
  int references = 0;  // it is active while there are any
  uint64_t id = 0;
  unsigned flags = 0;
  OpaqueStream default_stream;
  Pointer awaited_word = 0;  // by a kernel that spins in the default stream
};

struct State {
  std::recursive_mutex mutex;
  bool initialised = false;
  uint64_t last_id = 0;
  std::array<OpaqueContext, 2> contexts;
  std::list<OpaqueStream> streams;
  std::list<OpaqueEvent> events;
  std::map<Pointer, size_t> reserved;
  std::map<Pointer, Mapping> mappings;
  std::list<std::shared_ptr<Physical>> physicals;  // our own, until nobody maps them
};

State& state();
extern "C" [[gnu::visibility("default")]] pinion::fake_cuda::Controls fake_cuda;
[[noreturn]] void misuse(const char* what);

// Counts a call and holds the lock.
class Call {
 public:
  Call() : lock_(state().mutex) { ++fake_cuda.calls; }
  // For a call that needs one.
  [[nodiscard]] static OpaqueContext& context();

 private:
  std::lock_guard<std::recursive_mutex> lock_;
};

std::pair<const Pointer, Mapping>* mapping_at(Pointer address);
// False if a side is neither host memory nor all mapped.
bool is_copyable(const Copy& copy);
void carry_out(const Copy& copy);
// As cudaFree and its like do first.
void wait_for_device(OpaqueContext& context);
void check_not_being_copied(Pointer address, size_t bytes);
void free_all_of(Context context);

#define PINION_EXPORT(member, symbol, parameters) \
  extern "C" [[gnu::visibility("default")]] Result symbol parameters;
PINION_CUDA_CALLS(PINION_EXPORT)
PINION_CUDA_PROGRAM_CALLS(PINION_EXPORT)
#undef PINION_EXPORT

}  // namespace pinion::cuda
