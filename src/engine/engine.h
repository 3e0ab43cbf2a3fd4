// The protocol engine of one endpoint. All calls are serialised by the caller.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/address.h"
#include "config/settings.h"
#include "core/address_table.h"
#include "core/completion_queue.h"
#include "core/counter.h"
#include "core/progress_source.h"
#include "core/region_table.h"
#include "engine/operations.h"
#include "link/open_links.h"
#include "observe/stats.h"
#include "observe/trace.h"

namespace pinion {

// Hears what connection management needs. Called from inside progress: it must not call the engine.
class PeerObserver {
 public:
  virtual void on_notice(const Address& from, std::span<const std::byte> notice) noexcept = 0;
  // A connection ended or could not be made. `error` is 0 if the peer left in good order.
  virtual void on_peer_gone(const Address& peer, int error, std::string_view reason) noexcept = 0;

 protected:
  ~PeerObserver() = default;
};

// Where results go. Any of them may be null; all outlive the engine.
struct Bindings {
  CompletionQueue* transmit_queue = nullptr;
  CompletionQueue* receive_queue = nullptr;
  Counter* sends = nullptr;
  Counter* receives = nullptr;
  Counter* writes = nullptr;  // and atomics that do not fetch
  Counter* reads = nullptr;   // and atomics that fetch
  Counter* remote_writes = nullptr;
  Counter* remote_reads = nullptr;
  PeerObserver* observer = nullptr;
};

struct CensusEntry {
  RequestKind kind;
  RequestState state;
  WaitReason waiting_for;
  std::optional<Address> peer;
  size_t length;
  uint64_t age_ns;
  bool orphaned;  // in no queue and awaited by nobody: a leak
};

class Engine : public ProgressSource {
 public:
  // Starts the links. The tables outlive the engine. Throws Error.
  static std::unique_ptr<Engine> create(LinkSet links, const Settings& settings,
                                        const AddressTable& addresses, const RegionTable& regions,
                                        const Bindings& bindings);
  // Drops pending operations silently, and warns about any request that is left over.
  virtual ~Engine() = default;

  // Each returns 0, and then completes exactly once, or a negative FI_E code. An FI_INJECT operation that
  // asks for no completion is never queued, as nobody might poll for it: it leaves now or gives FI_EAGAIN.
  [[nodiscard]] virtual ssize_t send(const SendOperation& operation) noexcept = 0;
  [[nodiscard]] virtual ssize_t receive(const ReceiveOperation& operation) noexcept = 0;
  [[nodiscard]] virtual ssize_t rma(const RmaOperation& operation) noexcept = 0;
  [[nodiscard]] virtual ssize_t atomic(const AtomicOperation& operation) noexcept = 0;
  // Cancels one receive that has not matched. Returns whether there was one.
  virtual bool cancel(void* context) noexcept = 0;
  // Sends a few bytes to the peer's observer, ahead of any sends that are still queued.
  [[nodiscard]] virtual ssize_t send_notice(fi_addr_t peer, std::span<const std::byte> notice) noexcept = 0;

  virtual void set_min_multi_receive(size_t bytes) noexcept = 0;
  // Call after the address table has changed. A removed peer is freed once its traffic has ended.
  virtual void address_inserted(fi_addr_t index) noexcept = 0;
  virtual void address_removed(fi_addr_t index) noexcept = 0;
  // Call before the region leaves its table. On return, no byte of it is read or written any more.
  virtual void region_closing(const Region& region) noexcept = 0;

  // Every live request. Throws bad_alloc.
  [[nodiscard]] virtual std::vector<CensusEntry> census() const = 0;
  [[nodiscard]] virtual const EndpointStats& stats() const noexcept = 0;
};

}  // namespace pinion
