// An FI_EP_RDM endpoint, and the base of an FI_EP_MSG one. The calls that move data are in prov/calls/.
#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <array>
#include <bit>
#include <memory>
#include <optional>

#include "engine/engine.h"
#include "prov/objects/av.h"
#include "prov/objects/cntr.h"
#include "prov/objects/cq.h"
#include "prov/objects/domain.h"
#include "prov/offer.h"

namespace pinion {

class SharedReceiveContext;
class SharedTransmitContext;

class Endpoint : public FidObject<Endpoint, fid_ep, FI_CLASS_EP> {
 public:
  Endpoint(Domain& domain, const fi_info& info, void* context);
  ~Endpoint() override;

  int bind(struct fid* other, uint64_t flags) override;
  int control(int command, void* argument) override;

  [[nodiscard]] Domain& domain() const noexcept { return *domain_; }
  [[nodiscard]] GroupLock& lock() noexcept { return lock_; }
  // Null until the endpoint is enabled.
  [[nodiscard]] Engine* engine() const noexcept { return engine_; }
  [[nodiscard]] Member& member() const noexcept { return *member_; }

  // The flags of an operation whose call has none, and of one whose call has.
  [[nodiscard]] uint64_t transmit_flags() const noexcept { return transmit_.flags; }
  [[nodiscard]] uint64_t receive_flags() const noexcept { return receive_.flags; }
  [[nodiscard]] uint64_t transmit_flags(uint64_t given) const noexcept { return given | transmit_.forced; }
  [[nodiscard]] uint64_t receive_flags(uint64_t given) const noexcept { return given | receive_.forced; }
  // Those of fi_inject. Only a counter can show its completion level, so without one it has none to wait for.
  [[nodiscard]] uint64_t inject_flags() const noexcept {
    return counts_sends_ ? transmit_.flags & completion_levels : 0;
  }
  // What the engine calls the peer that the application names.
  [[nodiscard]] fi_addr_t destination(fi_addr_t given) const noexcept { return given & destination_mask_; }
  [[nodiscard]] fi_addr_t source(fi_addr_t given) const noexcept { return given | any_source_; }

  template <class Operation>
  [[gnu::always_inline]] ssize_t post(const Operation& operation) {
    const Direction& direction = std::is_same_v<Operation, ReceiveOperation> ? receive_ : transmit_;
    const Guard guard(lock_);
    if (direction.engine == nullptr) [[unlikely]] {
      // A copy, so that the usual course can keep the operation in registers.
      if constexpr (std::is_same_v<Operation, ReceiveOperation>)
        return receive_otherwise(Operation(operation));
      return direction.refusal;
    }
    Engine& engine = *direction.engine;
    if constexpr (std::is_same_v<Operation, SendOperation>) return engine.send(*member_, operation);
    if constexpr (std::is_same_v<Operation, ReceiveOperation>) return engine.receive(*inbox_, operation);
    if constexpr (std::is_same_v<Operation, RmaOperation>) return engine.rma(*member_, operation);
    if constexpr (std::is_same_v<Operation, AtomicOperation>) return engine.atomic(*member_, operation);
  }
  // Sends whatever FI_MORE has held back.
  [[gnu::cold]] void end_batch();

 protected:
  // The first step of construction; take_name is the last.
  Endpoint(Domain& domain, const fi_info& info, void* context, fi_ep_type type);
  // Holds that address, in place of any other. fi_setname calls it too.
  virtual void take_name(const Address& wanted);
  void enable();
  void release() override;
  // Without any lock. Sends the injects that are queued, for as long as their peers keep taking them.
  void flush_injects();
  // Under both locks: makes the engine, and returns what drives it.
  virtual ProgressSource& start_engine(Bindings bindings);
  ProgressSource& create_engine(LinkSet links, const AddressTable& addresses, const Bindings& bindings);
  // In place of that: takes a place in the engine of `shared_port_`.
  ProgressSource& join_engine(Member& member) noexcept;
  // Under both locks, just before it leaves its engine.
  virtual void on_stop() noexcept {}
  virtual void leave_engine() noexcept { engine_->remove(*member_); }
  [[nodiscard]] RunningEndpoint running() noexcept { return {engine_, source_, &lock_}; }
  // Null unless a shared receive context is bound.
  [[nodiscard]] Inbox* shared_inbox() const noexcept;
  [[nodiscard]] bool counts_remote_access() const noexcept;
  // For a shared receive context: it needs no queue, and all its receives go to receive_otherwise.
  void receive_for_others() noexcept { receive_.capable = false, receive_.forced = 0; }
  virtual ssize_t receive_otherwise(const ReceiveOperation& /*operation*/) { return receive_.refusal; }
  // For a context of `parent`: it takes that one's options, and serves FI_TRANSMIT or FI_RECV alone.
  void become_context_of(Endpoint& parent, uint64_t side);
  void allow_transmit() noexcept;
  void refuse_transmit(int code) noexcept { transmit_.engine = nullptr, transmit_.refusal = -code; }
  int set_name(void* address, size_t length);
  int get_name(void* address, size_t* length);

  GroupLock lock_;
  const AddressFormat format_;
  Address name_;  // as fi_getname gives it
  Use<Eq> events_;
  Use<Av> addresses_;
  std::shared_ptr<SharedPort> shared_port_;  // null if it has a port of its own

 private:
  struct Direction {
    Engine* engine = nullptr;         // null while operations are refused
    uint64_t flags = 0;               // the defaults with `forced`
    uint64_t forced = FI_COMPLETION;  // 0 under FI_SELECTIVE_COMPLETION
    uint64_t defaults = 0;
    int refusal = -FI_EOPBADSTATE;
    bool capable = true;
    Use<Cq> queue;
  };
  struct CounterRole {
    uint64_t flag;
    Counter* Bindings::*binding;
  };
  static constexpr std::array<CounterRole, 6> counter_roles{{{FI_SEND, &Bindings::sends},
                                                             {FI_RECV, &Bindings::receives},
                                                             {FI_WRITE, &Bindings::writes},
                                                             {FI_READ, &Bindings::reads},
                                                             {FI_REMOTE_WRITE, &Bindings::remote_writes},
                                                             {FI_REMOTE_READ, &Bindings::remote_reads}}};

  void bind_queue(Cq& queue, uint64_t flags);
  void check_counter(const Cntr& counter, uint64_t flags) const;
  void bind_counter(Cntr& counter, uint64_t flags);
  void bind_late_counter(Cntr& counter, uint64_t flags);
  [[nodiscard]] Bindings bindings() const;
  [[nodiscard]] std::vector<Waitable*> waitables() const;
  void bind_transmit_context(const SharedTransmitContext& shared);
  void bind_receive_context(SharedReceiveContext& shared);
  void choose_port();
  [[nodiscard]] Av* addresses_in_use() const noexcept;
  void attach(Waitable& reader, ProgressSource& source);
  void stop_engine();
  int change_flags(int command, uint64_t* flags);
  ssize_t cancel(void* context);
  int permit(int name, bool permitted);
  int get_option(int level, int name, void* value, size_t* length);
  int set_option(int level, int name, const void* value, size_t length);

  Direction transmit_;
  Direction receive_;
  Member* member_ = nullptr;
  Inbox* inbox_ = nullptr;  // null if it has none of its own
  bool counts_sends_ = false;
  fi_addr_t destination_mask_;
  fi_addr_t any_source_;
  bool counts_rma_;  // FI_RMA_EVENT
  bool source_errors_;
  bool permits_shared_memory_ = true;
  uint64_t orders_ = 0;
  std::optional<uint8_t> tos_;
  ProgressSource* source_ = nullptr;
  Use<Domain> domain_;
  std::array<Use<Cntr>, counter_roles.size()> counters_;
  size_t min_multi_receive_bytes_ = default_min_multi_receive_bytes;
  std::array<std::optional<size_t>, 8> lowered_limits_;      // FI_OPT_MAX_MSG_SIZE and the seven after it
  const SharedTransmitContext* transmit_context_ = nullptr;  // only compared: it may have closed
  Use<SharedReceiveContext> receive_context_;
  std::vector<std::pair<Waitable*, ProgressSource*>> attachments_;
  // Where it would open its links, while it may still share those of a transmit context.
  std::optional<Address> deferred_source_;
  PortReservation port_;
  Engine* engine_ = nullptr;
  std::unique_ptr<Engine> own_engine_;
};

extern fi_ops_msg message_ops;
extern fi_ops_tagged tagged_ops;
extern fi_ops_rma rma_ops;
extern fi_ops_atomic atomic_ops;

int query_atomic(Domain& domain, fi_datatype datatype, fi_op op, fi_atomic_attr* attributes, uint64_t flags);
// Answers fi_getopt with a size_t.
int give_option(size_t option, void* value, size_t* length) noexcept;

}  // namespace pinion
