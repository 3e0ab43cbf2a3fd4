// The event queue. Reading it drives the endpoints whose connections it reports on.
#pragma once

#include <rdma/fi_eq.h>

#include <list>
#include <mutex>
#include <string>

#include "prov/hints.h"
#include "prov/objects/error_data.h"
#include "prov/objects/fabric.h"
#include "prov/wait/sleeping.h"

namespace pinion {

// Locks are taken in this order: sources_lock_, an endpoint's, events_mutex_.
class Eq final : public FidObject<Eq, fid_eq, FI_CLASS_EQ> {
 public:
  Eq(Fabric& fabric, const fi_eq_attr& attributes, void* context);

  int control(int command, void* argument) override { return wait_object_.control(command, argument); }
  int try_wait();

  // Both without `lock`, which guards the source. It stays until it has been detached as often as attached.
  void attach(ProgressSource& source, GroupLock& lock);
  void detach(ProgressSource& source);

  void push(uint32_t type, const fi_eq_entry& entry);
  void push_connection(uint32_t type, struct fid& subject, InfoPtr info, std::string_view data);
  // `data` is a text, unless `entry.prov_errno` is rejected_by_peer.
  void push_error(const fi_eq_err_entry& entry, std::string_view data);
  // Drops the connection events of an endpoint that is closing. Those of other objects stay, by fi_av(3).
  void forget(const struct fid& endpoint);

 private:
  struct Event {
    uint32_t type = 0;
    const struct fid* endpoint = nullptr;
    std::string bytes;       // the entry, or the data of an error
    size_t least_bytes = 0;  // a reader with less room than the whole loses only what follows these
    InfoPtr info;            // passes to the reader
    std::optional<fi_eq_err_entry> error;
  };
  struct Source {
    ProgressSource* source;
    GroupLock* lock;
    WakeRequest request;
    size_t attachments = 1;
  };

  ssize_t read(uint32_t* type, void* buffer, size_t length, uint64_t flags);
  ssize_t read_error(fi_eq_err_entry* entry, uint64_t flags);
  ssize_t write(uint32_t type, const void* buffer, size_t length, uint64_t flags);
  ssize_t wait(uint32_t* type, void* buffer, size_t length, int timeout_ms, uint64_t flags);
  void enqueue(Event event);
  void progress();
  bool empty();
  void sleep(BlockingCall& call);

  Use<Fabric> fabric_;
  bool writable_;
  WaitObject wait_object_;
  Bell bell_;
  std::mutex sleep_mutex_;
  GroupLock sources_lock_;
  std::list<Source> sources_;
  std::mutex events_mutex_;
  std::list<Event> events_;
  ErrorData error_data_;
};

}  // namespace pinion
