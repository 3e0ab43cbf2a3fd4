/* Pinion's extensions to libfabric: statistics, the request census, the registration cache and GPU memory.
 *
 *   struct fi_pinion_ops *ops;
 *   fi_open_ops(&domain->fid, FI_PINION_OPS, 0, (void **)&ops, NULL);
 *
 * Structures only ever grow at the end. Calls take the size that the caller was compiled with, and return
 * 0 or a negative FI_E code. Any thread may make them. An endpoint must be enabled first.
 */
#ifndef FI_EXT_PINION_H
#define FI_EXT_PINION_H

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FI_PINION_OPS "pinion_ops"

struct fi_pinion_cache_stats {
  char monitor[16]; /* "userfaultfd", "memhooks", "external" or "none" */
  uint64_t hits;
  uint64_t misses; /* the sum of the reasons below */
  uint64_t misses_first_use;
  uint64_t misses_unmapped;
  uint64_t misses_evicted;
  uint64_t misses_more_rights;
  uint64_t misses_larger_range;
  uint64_t misses_unwatchable;
  uint64_t misses_no_monitor;
  uint64_t registrations; /* of application memory */
  uint64_t evictions;
  uint64_t invalidations;
  uint64_t failures;
  uint64_t regions;
  /* Of the whole process. */
  uint64_t pinned_bytes;
  uint64_t peak_pinned_bytes;
  uint64_t budget_bytes;
};

enum fi_pinion_link { FI_PINION_LINK_SELF, FI_PINION_LINK_LOCAL, FI_PINION_LINK_VERBS };

/* Operations that an endpoint started on one link. */
struct fi_pinion_link_stats {
  uint64_t messages;
  uint64_t message_bytes;
  uint64_t reads;
  uint64_t writes;
  uint64_t rma_bytes;
  uint64_t atomics;
  uint64_t zero_copy_bytes; /* bulk data that arrived here, or went by direct RMA */
  uint64_t copied_bytes;
  uint64_t connections;
  uint64_t work_requests; /* of the adapter's send queues */
  uint64_t work_completions;
};

struct fi_pinion_endpoint_stats {
  uint64_t received_messages;
  uint64_t unexpected_messages;
  uint64_t unexpected_bytes;
  uint64_t unexpected_peak_bytes;
  uint64_t unexpected_budget_bytes;
  uint64_t loaned_bytes;
  uint64_t pool_in_use_bytes;
  uint64_t pool_pooled_bytes;
  uint64_t pool_peak_bytes;
  uint64_t live_requests;
  uint64_t peers;
  uint64_t connected_peers;
  uint64_t failed_peers;
};

/* The texts are valid during the callback only. */
struct fi_pinion_request {
  const char* kind;
  const char* state;
  const char* waiting_for;
  const char* peer; /* "any" for a wildcard receive */
  uint64_t length;
  uint64_t age_ns;
  int leaked; /* in no queue and awaited by nobody */
};

struct fi_pinion_gpu_cache_stats {
  uint64_t hits;
  uint64_t misses;
  uint64_t invalidations; /* entries dropped because their memory was freed */
  uint64_t evictions;
  uint64_t entries;
  uint64_t bytes;
};

/* Of the whole process: bytes moved into or out of its device memory, by path. */
struct fi_pinion_gpu_stats {
  uint64_t ipc_bytes;    /* counted at the receiving end alone */
  uint64_t direct_bytes; /* by the adapter, apart from peers' RMA */
  uint64_t staged_bytes;
  struct fi_pinion_gpu_cache_stats ipc_cache;
  struct fi_pinion_gpu_cache_stats registration_cache;
};

/* How large transfers of one GPU buffer travel. */
struct fi_pinion_gpu_path {
  char within_node[16];   /* "ipc" or "staged" */
  char between_nodes[16]; /* "dmabuf", "peer_memory", "staged", or "none" without an adapter */
  char reason[256];       /* why there is no better path between nodes, or empty */
};

struct fi_pinion_ops {
  size_t size;
  int (*cache_stats)(struct fid_domain* domain, struct fi_pinion_cache_stats* stats, size_t size);
  /* Deregisters every cached region that is not in use. */
  int (*cache_flush)(struct fid_domain* domain);
  /* Call before the range is unmapped or its pages are replaced, if the monitor cannot see that, as under
   * FI_PINION_MONITOR=external. It works under every monitor, and from inside an allocator. */
  void (*report_unmap)(const void* address, size_t length);
  int (*endpoint_stats)(struct fid_ep* ep, struct fi_pinion_endpoint_stats* stats, size_t size);
  int (*link_stats)(struct fid_ep* ep, enum fi_pinion_link link, struct fi_pinion_link_stats* stats,
                    size_t size);
  /* Calls `visit`, unless it is NULL, for each live request, and returns their number. */
  ssize_t (*census)(struct fid_ep* ep, void (*visit)(const struct fi_pinion_request* request, void* arg),
                    void* arg);
  int (*gpu_stats)(struct fi_pinion_gpu_stats* stats, size_t size);
  /* For a domain with FI_HMEM and an address in GPU memory. It runs the adapter's self-test if that is due.
   */
  int (*gpu_path)(struct fid_domain* domain, const void* address, struct fi_pinion_gpu_path* path,
                  size_t size);
};

#ifdef __cplusplus
}
#endif

#endif
