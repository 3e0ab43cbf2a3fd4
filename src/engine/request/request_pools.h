// The memory of an engine's requests: a pool for each kind, which one component makes its requests from.
#pragma once

#include "engine/request/requests.h"
#include "observe/stats.h"

namespace pinion {

template <class T, RequestKind Kind>
class RequestPool : public Pool<T> {
 public:
  // `clock_ns` outlives the pool.
  RequestPool(EndpointStats& stats, const uint64_t& clock_ns) noexcept
      : Pool<T>(stats.live_requests[static_cast<size_t>(Kind)], stats.request_pool), clock_ns_(clock_ns) {}

  // Null when memory runs out.
  [[nodiscard, gnu::always_inline]] T* make(RequestState state, Peer* peer, size_t length) noexcept {
    T* request = this->acquire();
    if (request == nullptr) [[unlikely]]
      return nullptr;
    request->peer = peer;
    request->length = length;
    request->born_ns = clock_ns_;
    request->kind = Kind;
    request->state = state;
    return request;
  }

  // The request that a packet names, which must be one that its sender takes part in.
  [[nodiscard]] T* find_for(const Peer& peer, PoolId id) const noexcept {
    T* request = this->find(id);
    return request != nullptr && request->peer == &peer ? request : nullptr;
  }

 private:
  const uint64_t& clock_ns_;
};

using ReceivePool = RequestPool<Receive, RequestKind::receive>;
using SourcePool = RequestPool<Source, RequestKind::source>;
using SinkPool = RequestPool<Sink, RequestKind::sink>;

struct TransmitPools {
  RequestPool<Send, RequestKind::send> sends;
  RequestPool<Rma, RequestKind::write> writes;
  RequestPool<Rma, RequestKind::read> reads;
  RequestPool<Atomic, RequestKind::atomic> atomics;

  template <class Visit>
  void for_each(Visit visit) {
    visit(sends), visit(writes), visit(reads), visit(atomics);
  }
  void for_each_request(auto visit) {
    for_each([&](auto& pool) { pool.for_each(visit); });
  }
  // Calls `visit` on the pool for that kind of transmit.
  auto with_pool(RequestKind kind, auto visit) {
    if (kind == RequestKind::send) return visit(sends);
    if (kind == RequestKind::write) return visit(writes);
    return kind == RequestKind::read ? visit(reads) : visit(atomics);
  }
};

struct RequestPools {
  RequestPools(EndpointStats& stats, const uint64_t& clock_ns) noexcept
      : receives(stats, clock_ns),
        transmits{{stats, clock_ns}, {stats, clock_ns}, {stats, clock_ns}, {stats, clock_ns}},
        sources(stats, clock_ns),
        sinks(stats, clock_ns) {}

  template <class Visit>
  void for_each(Visit visit) {
    visit(receives), transmits.for_each(visit), visit(sources), visit(sinks);
  }

  ReceivePool receives;
  TransmitPools transmits;
  SourcePool sources;
  SinkPool sinks;
};

}  // namespace pinion
