// The fake driver's devices, contexts, streams and its one kernel.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "test/gpu/fake/state.h"

namespace pinion::cuda {
namespace {

// A copy finishes only after it has been asked about this often.
constexpr unsigned queries_per_copy = 3;
// Pinion's wait for a copy from pageable memory is bounded by time, so time must end such a copy too.
constexpr std::chrono::milliseconds landing_time{1};
constexpr auto launch_failed = static_cast<Result>(719);

thread_local std::array<Context, 8> context_stack;
thread_local size_t context_depth = 0;

bool is_device(int device) { return device >= 0 && static_cast<size_t>(device) < state().contexts.size(); }

void activate(int device) {
  OpaqueContext& context = state().contexts.at(device);
  if (context.references++ != 0) return;
  context.device = device;
  context.id = ++state().last_id;
  context.default_stream.context = &context;
  ++fake_cuda.contexts_created;
}

void destroy(OpaqueContext& context) {
  wait_for_device(context);
  free_all_of(&context);
  for (OpaqueStream& stream : state().streams) {
    if (stream.context == &context) stream.context = nullptr;
  }
  for (OpaqueEvent& event : state().events) {
    if (event.context == &context) event.context = nullptr;
  }
  context = {};
}

bool kernel_spins(OpaqueContext& context) {
  uint32_t word = 0;
  if (context.awaited_word != 0) carry_out({pointer_to(&word), context.awaited_word, sizeof word});
  if (word != 0) context.awaited_word = 0;
  return context.awaited_word != 0;
}

OpaqueStream& checked(Stream stream) {
  OpaqueContext& context = Call::context();
  if (stream != nullptr && stream->context != &context) misuse("a stream was used outside its context");
  return stream != nullptr ? *stream : context.default_stream;
}

void finish_oldest(OpaqueStream& stream) {
  const Copy& copy = stream.copies.front();
  if (fake_cuda.copies_fail && copy.staged.empty()) {
    stream.error = launch_failed;
  } else {
    carry_out(copy);
  }
  if (copy.staged.empty()) --fake_cuda.copies_under_way;
  stream.copies.pop_front();
  stream.queries = 0;
}

// Counts a query of the stream's oldest copy.
bool is_due(OpaqueStream& stream) {
  const Copy& copy = stream.copies.front();
  if (++stream.queries >= queries_per_copy) return true;
  return stream.queries > 1 && !copy.staged.empty() && Clock::now() - copy.began >= landing_time;
}

// Whether the first so many copies of the stream have finished. Unlike a real error, the fake's lasts only
// while it is wanted.
Result advance(OpaqueStream& stream, uint64_t copies, bool wait) {
  if (stream.blocking && kernel_spins(*stream.context)) {
    if (wait) misuse("deadlock: a wait for the default stream, where a kernel waits for data");
    return not_ready;
  }
  const auto is_pending = [&] { return stream.started - stream.copies.size() < copies; };
  if (is_pending() && !fake_cuda.copies_stall && is_due(stream)) finish_oldest(stream);
  while (wait && is_pending()) finish_oldest(stream);
  if (is_pending()) return not_ready;
  if (!fake_cuda.copies_fail) stream.error = success;
  return stream.error;
}

Result follow(Event event, bool wait) {
  const Call call;
  if (event->context == nullptr) misuse("an event outlived its context");
  return event->stream != nullptr ? advance(*event->stream, event->copies, wait) : success;
}

}  // namespace

State& state() {
  static State* const all = new State;
  return *all;
}

void misuse(const char* what) {
  std::fprintf(stderr, "fake CUDA driver: %s\n", what);
  std::abort();
}

OpaqueContext& Call::context() {
  if (context_depth == 0 || context_stack.at(context_depth - 1)->references == 0)
    misuse("a call that needs a context was made without one");
  return *context_stack.at(context_depth - 1);
}

void wait_for_device(OpaqueContext& context) {
  advance(context.default_stream, context.default_stream.started, true);
}

void check_not_being_copied(Pointer address, size_t bytes) {
  const auto overlaps = [&](Pointer other, size_t size) {
    return other < address + bytes && address < other + size;
  };
  for (const OpaqueStream& stream : state().streams) {
    for (const Copy& copy : stream.copies) {
      if (overlaps(copy.into, copy.bytes) || overlaps(copy.from, copy.bytes))
        misuse("memory was given up while a copy of it was under way");
    }
  }
}

Result cuInit(unsigned /*flags*/) {
  const Call call;
  state().initialised = true;
  return success;
}

Result cuGetErrorName(Result result, const char** name) {
  *name = result == launch_failed ? "CUDA_ERROR_LAUNCH_FAILED" : "CUDA_ERROR_OF_THE_FAKE";
  return success;
}

Result cuDeviceGetCount(int* count) {
  const Call call;
  *count = static_cast<int>(state().contexts.size());
  return state().initialised ? success : not_initialized;
}

Result cuDeviceGet(int* device, int ordinal) {
  const Call call;
  *device = ordinal;
  return is_device(ordinal) ? success : invalid_value;
}

Result cuDeviceGetName(char* name, int room, int /*device*/) {
  std::snprintf(name, static_cast<size_t>(room), "Fake GPU");
  return success;
}

Result cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  const Call call;
  *value = 1;
  return attribute == dma_buf_supported ? success : invalid_value;
}

Result cuDeviceTotalMem_v2(size_t* bytes, int /*device*/) {
  const Call call;
  *bytes = fake_cuda.capacity_bytes;
  return success;
}

Result cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  const Call call;
  *flags = state().contexts.at(device).flags;
  *active = state().contexts.at(device).references != 0 ? 1 : 0;
  return success;
}

Result cuDevicePrimaryCtxRetain(Context* context, int device) {
  const Call call;
  if (!state().initialised) return not_initialized;
  activate(device);
  *context = &state().contexts.at(device);
  return success;
}

Result cuDevicePrimaryCtxRelease_v2(int device) {
  const Call call;
  OpaqueContext& context = state().contexts.at(device);
  if (context.references == 0) misuse("a primary context was released too often");
  if (--context.references == 0) destroy(context);
  return success;
}

Result cuDevicePrimaryCtxReset_v2(int device) {
  const Call call;
  destroy(state().contexts.at(device));
  return success;
}

Result cuCtxPushCurrent_v2(Context context) {
  const Call call;
  context_stack.at(context_depth++) = context;
  return success;
}

Result cuCtxPopCurrent_v2(Context* context) {
  const Call call;
  if (context_depth == 0) misuse("a context was popped that nobody had pushed");
  *context = context_stack.at(--context_depth);
  return success;
}

Result cuCtxSetCurrent(Context context) {
  if (context_depth != 0) --context_depth;
  return context != nullptr ? cuCtxPushCurrent_v2(context) : success;
}

Result cuCtxGetCurrent(Context* context) {
  const Call call;
  *context = context_depth != 0 ? context_stack.at(context_depth - 1) : nullptr;
  return state().initialised ? success : not_initialized;
}

Result cuCtxGetDevice(int* device) {
  const Call call;
  *device = Call::context().device;
  return success;
}

Result cuCtxGetId(Context context, unsigned long long* id) {
  const Call call;
  *id = context->id;
  if (context->references == 0) ++fake_cuda.dead_context_uses;
  return context->references != 0 ? success : invalid_context;
}

Result cuCtxGetFlags(unsigned* flags) {
  const Call call;
  *flags = Call::context().flags;
  return success;
}

Result cuCtxSetFlags(unsigned flags) {
  const Call call;
  Call::context().flags = flags;
  return success;
}

Result cuCtxSynchronize() {
  const Call call;
  wait_for_device(Call::context());
  return success;
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  const Call call;
  thread_local int current = 0;
  std::swap(current, *mode);
  return success;
}

Result cuStreamCreate(Stream* stream, unsigned flags) {
  const Call call;
  *stream = &state().streams.emplace_back(OpaqueStream{&Call::context(), flags != non_blocking_stream});
  return success;
}

Result cuStreamQuery(Stream stream) {
  const Call call;
  if (stream == nullptr && fake_cuda.hides_copies) return success;
  return advance(checked(stream), checked(stream).started, false);
}

Result cuStreamSynchronize(Stream stream) {
  const Call call;
  return advance(checked(stream), checked(stream).started, true);
}

Result cuStreamIsCapturing(Stream stream, int* status) {
  const Call call;
  checked(stream);
  *status = 0;
  return success;
}

Result cuMemcpyAsync(Pointer into, Pointer from, size_t bytes, Stream stream) {
  const Call call;
  OpaqueStream& queue = checked(stream);
  if (!is_copyable({into, from, bytes})) return invalid_value;
  queue.copies.push_back({into, from, bytes});
  ++queue.started;
  ++fake_cuda.copies_under_way;
  return success;
}

// Without SYNC_MEMOPS it returns once the bytes have left pageable memory, which is before they land.
Result cuMemcpyHtoD_v2(Pointer into, const void* from, size_t bytes) {
  const Call call;
  OpaqueContext& context = Call::context();
  wait_for_device(context);
  if (bytes == 0) return success;
  if (mapping_at(into) == nullptr || !is_copyable({into, pointer_to(from), bytes})) return invalid_value;
  const auto* first = static_cast<const std::byte*>(from);
  Copy& copy = context.default_stream.copies.emplace_back(Copy{into, 0, bytes, {first, first + bytes}});
  copy.from = pointer_to(copy.staged.data());
  ++context.default_stream.started;
  const bool syncs = mapping_at(into)->second.sync_memops || (context.flags & context_sync_memops) != 0;
  if (syncs && !fake_cuda.hides_copies) wait_for_device(context);
  return success;
}

Result cuMemcpyDtoH_v2(void* into, Pointer from, size_t bytes) {
  const Call call;
  wait_for_device(Call::context());
  if (!is_copyable({pointer_to(into), from, bytes})) return invalid_value;
  carry_out({pointer_to(into), from, bytes});
  return success;
}

Result cuEventCreate(Event* event, unsigned /*flags*/) {
  const Call call;
  *event = &state().events.emplace_back(OpaqueEvent{&Call::context()});
  return success;
}

Result cuEventRecord(Event event, Stream stream) {
  const Call call;
  if (event->context != &Call::context()) misuse("an event was recorded outside its context");
  event->stream = &checked(stream);
  event->copies = event->stream->started;
  return success;
}

Result cuEventQuery(Event event) { return follow(event, false); }
Result cuEventSynchronize(Event event) { return follow(event, true); }

Result cuModuleLoadData(Module* /*module*/, const void* /*text*/) { return success; }
Result cuModuleGetFunction(Kernel* /*kernel*/, Module /*module*/, const char* /*name*/) { return success; }

// Every kernel is the tests' one, which spins until the word that it is given is not 0.
Result cuLaunchKernel(Kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
                      void** arguments, void**) {
  const Call call;
  wait_for_device(Call::context());
  Call::context().awaited_word = *static_cast<Pointer*>(arguments[0]);
  return success;
}

}  // namespace pinion::cuda
