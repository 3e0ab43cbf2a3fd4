// The objects behind the handles of the fake libibverbs and librdmacm.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <cerrno>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "test/sim/fake/readiness.h"
#include "test/sim/fake/world.h"

namespace pinion::sim {

// Allocates nothing while it is empty, which counts with a million queue pairs.
template <class T>
using Queue = std::list<T>;
using Bytes = std::vector<std::byte>;
using Pieces = std::vector<ibv_sge>;

// Held for the length of each library call: the fake's memory is charged to nobody, and the rest of the
// world may run before the call returns.
class Call {
 public:
  Call() : scope_(nullptr) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  [[nodiscard]] Process& process() const;

 private:
  Exclusive exclusive_;
  RunAs scope_;
};

struct ListedDevice : ibv_device {
  Nic* nic;
};

struct Context : Object, ibv_context {
  static constexpr const char* name = "device context";
  Context(Process& owner, Nic& opened);
  // Without a queue pair, it is about the port or the device.
  void raise(ibv_event_type type, QueuePair* queue_pair = nullptr);

  ListedDevice own_device{};
  Readiness readiness;
  Queue<ibv_async_event> events;
};

bool names_queue_pair(const ibv_async_event& event);

struct ProtectionDomain : Object, ibv_pd {
  static constexpr const char* name = "protection domain";
  int users = 0;
};

struct MemoryRegion : Object, ibv_mr {
  static constexpr const char* name = "memory region";
  void on_process_death() override;
  [[nodiscard]] bool is_stale(uint64_t address, uint64_t bytes) const;
  // Where in the process a peer's address is.
  [[nodiscard]] uint64_t locate(uint64_t remote) const {
    return remote - iova + reinterpret_cast<uintptr_t>(addr);
  }

  uint64_t iova = 0;
  bool is_dmabuf = false;  // so that local pieces too name it by its iova
  unsigned access = 0;
  size_t pinned_bytes = 0;
  std::vector<std::pair<uint64_t, uint64_t>> replaced;  // the ranges whose pages are old ones
  size_t unplaced_writes = 0;
};

struct CompletionQueue;

struct CompletionChannel : Object, ibv_comp_channel {
  static constexpr const char* name = "completion channel";
  Readiness readiness;
  Queue<CompletionQueue*> events;
};

struct CompletionQueue : Object, ibv_cq {
  static constexpr const char* name = "completion queue";
  struct Entry {
    ibv_wc completion;
    QueuePair* queue_pair;
    bool is_receive;
    uint64_t sends_through;  // polling it frees the send queue's slots up to here
  };
  void push(Entry entry, bool solicited = false);

  enum class Armed : uint8_t { no, solicited, all } armed = Armed::no;
  Queue<Entry> entries;
  int users = 0;
  int64_t unacknowledged_events = 0;
};

struct Receive {
  uint64_t wr_id;
  Pieces pieces;
};

struct ReceiveQueue {
  int post(ibv_recv_wr* request, ibv_recv_wr** bad);

  uint32_t depth = 0, max_pieces = 0;
  uint32_t used_slots = 0;  // a slot is free once its completion has been polled
  Queue<Receive> posted;
  size_t most_posted = 0;
};

struct SharedReceiveQueue : Object, ibv_srq {
  static constexpr const char* name = "shared receive queue";
  ReceiveQueue queue;
  int users = 0;
};

struct Send {
  ibv_send_wr request;  // without its pointers
  Pieces pieces;
  Bytes inline_data;
  uint64_t length = 0;
  uint64_t number = 0;
  ibv_wc_status status = IBV_WC_SUCCESS;
  bool answered = false;    // a read whose data has arrived
  uint64_t arrival_ns = 0;  // of its data, once that has been given time on the wire

  [[nodiscard]] bool is_write() const {
    return request.opcode == IBV_WR_RDMA_WRITE || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  }
  [[nodiscard]] bool has_immediate() const {
    return request.opcode == IBV_WR_SEND_WITH_IMM || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  }
  [[nodiscard]] bool takes_receive() const { return request.opcode == IBV_WR_SEND || has_immediate(); }
  [[nodiscard]] bool is_read() const { return request.opcode == IBV_WR_RDMA_READ; }
  [[nodiscard]] bool is_inline() const { return (request.send_flags & IBV_SEND_INLINE) != 0; }
};

// What a responder has acknowledged but not yet written to memory.
struct Placement {
  Bytes data;
  uint64_t number = 0;             // of its request
  MemoryRegion* region = nullptr;  // of a write
  uint64_t address = 0;
  std::optional<Receive> receive;
  ibv_wc completion{};
  bool solicited = false;
};

struct QueuePair : Object, ibv_qp {
  static constexpr const char* name = "queue pair";
  void on_process_death() override;

  int modify(const ibv_qp_attr& wanted, int mask);
  int post(const ibv_send_wr& request);
  [[nodiscard]] ReceiveQueue& receives();
  [[nodiscard]] bool failed() const { return attributes.qp_state == IBV_QPS_ERR; }

  // The transport.
  void start_transmitting(uint64_t delay_ns);
  void enter_error();
  void flush();
  void flush_soon();
  void place_all();
  void fail_oldest(ibv_wc_status status);
  void on_device_removal();

  // `ibv_qp::state` is only what the library last saw; the adapter's state is here.
  ibv_qp_attr attributes{};
  bool signal_all = false;
  ReceiveQueue own_receives;
  Queue<Send> unsent, unacknowledged;
  uint64_t posted_sends = 0, freed_sends = 0;
  int unacknowledged_events = 0;
  bool awaiting_established = false, first_packet_reported = false;

 private:
  [[nodiscard]] QueuePair* counterpart();
  [[nodiscard]] QueuePair* responder();
  [[nodiscard]] bool path_is_up();
  void transmit();
  ibv_wc_status execute(const Send& send, QueuePair& target);
  ibv_wc_status refused_by(QueuePair& target);
  ibv_wc_status accept(const Send& send, Bytes data);
  void acknowledge_soon(uint64_t delay_ns);
  void acknowledge();
  ibv_wc_status finish_read(Send& send, QueuePair& target);
  void complete_send(const Send& send, ibv_wc_status status);
  void fail_receive(const Receive& receive, ibv_wc_status status);
  void refuse(ibv_event_type event);
  void flush_sends();
  void flush_receives();
  void place_soon();
  void place_one();
  [[nodiscard]] uint64_t ack_timeout_ns();
  [[nodiscard]] MemoryRegion* remote_region(const Send& send, unsigned access);
  [[nodiscard]] bool check_pieces(const Pieces& pieces, unsigned access, const char* use);
  [[nodiscard]] bool hangs();
  void leave_requests_in_fabric();
  void receive_late(const std::vector<Send>& requests);
  void note_acknowledged(const Send& send);

  Nic* far_ = nullptr;
  uint64_t received_through_ = 0, acknowledged_through_ = 0;  // the numbers of the peer's requests
  Queue<Placement> placements_;
  bool transmitting_ = false, acknowledging_ = false, placing_ = false;
  bool flushing_sends_ = false, flushing_receives_ = false;
  bool halted_ = false, hung_ = false, last_receive_reported_ = false;
  unsigned timeouts_ = 0, ack_timeouts_ = 0, not_ready_count_ = 0, reads_in_flight_ = 0;
};

inline constexpr uint32_t psn_mask = 0xff'ffff;

// The GID table of every port: the link-local address, then the routable one.
inline constexpr int link_local_gid_index = 0, routable_gid_index = 1, gid_table_length = 4;
ibv_gid gid_of(const Address& ip);
Address ip_of(const ibv_gid& gid);

MemoryRegion* region_by_rkey(Nic& nic, uint32_t rkey);
Bytes gather(const Pieces& pieces);
Context& cm_context_of(Process& process, const Nic& nic);
void install_queue_operations(ibv_context_ops& operations);

template <class T, class Handle>
T& create(Process& process, Nic* nic = nullptr) {
  auto object = std::make_shared<T>();
  static_cast<Handle&>(*object) = {};
  object->nic = nic;
  world().adopt(static_cast<Handle*>(object.get()), object, process, T::name);
  return *object;
}

inline Nic& nic_of(ibv_context* context) { return *static_cast<Context*>(context)->nic; }

// The kernel has destroyed the objects of a removed device, and libibverbs reports that as a failure.
inline int release(const void* handle, const Object& object) {
  const bool is_gone = object.nic->removed.has_value();
  world().release(handle);
  return is_gone ? EIO : 0;
}

template <class T, class Handle>
T& as(Handle* handle) {
  world().check_alive(handle, T::name);
  return static_cast<T&>(*handle);
}

// The three ways in which these libraries report failure.
inline std::nullptr_t null_with(int error) {
  errno = error;
  return nullptr;
}
inline int minus_one_with(int error) {
  errno = error;
  return -1;
}
inline int misuse(int error, const std::string& what) {
  world().violation(what);
  return error;
}

}  // namespace pinion::sim
