// An open RDM endpoint with all that it needs. Use inside a job only: a step that fails abandons the test.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext_pinion.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sys/socket.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "api/harness/bytes.h"
#include "api/harness/process.h"

namespace pinion::test {

inline constexpr uint32_t api_version = FI_VERSION(1, 17);

struct Closer {
  template <class T>
  void operator()(T* object) const {
    EXPECT_EQ(fi_close(&object->fid), 0) << "closing an object of class " << object->fid.fclass;
  }
  void operator()(fi_info* info) const { fi_freeinfo(info); }
};

template <class T>
using Owned = std::unique_ptr<T, Closer>;

struct Options {
  uint64_t caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE | FI_MULTI_RECV |
                  FI_FENCE | FI_RMA_EVENT;
  std::function<void(fi_info&)> hints;  // has the last word
  std::function<void(fid_ep*)> before_enable;
  std::string node, service;  // the endpoint's own address
  fi_av_type av_type = FI_AV_TABLE;
  fi_cq_format format = FI_CQ_FORMAT_TAGGED;
  size_t cq_size = 0;
  fi_wait_obj wait = FI_WAIT_NONE;  // of the CQ
  bool selective = false;
  uint64_t counters = 0;  // one for each of FI_SEND, FI_RECV, FI_READ, FI_WRITE and FI_REMOTE_* set here
};

Owned<fi_info> make_hints(const Options& options = {});

struct Domain {
  explicit Domain(const Options& options = {}, Where where = {});
  [[nodiscard]] fi_pinion_cache_stats cache_stats() const;

  Owned<fi_info> info;
  Owned<fid_fabric> fabric;
  Owned<fid_domain> domain;
  fi_pinion_ops* ops = nullptr;
};

struct Name {
  sockaddr_storage storage;
  [[nodiscard]] std::string ip() const;
  [[nodiscard]] std::string port() const;
};

// A success or an error, whatever the CQ's format.
struct Completion : fi_cq_tagged_entry {
  fi_addr_t source = FI_ADDR_NOTAVAIL;
  int err = 0;
  size_t olen = 0;
  std::string text;  // from fi_cq_strerror
};

// What a peer needs to reach a region.
struct Target {
  uint64_t address;
  uint64_t key;
  Target operator+(uint64_t offset) const { return {address + offset, key}; }
};

inline constexpr uint64_t remote_rights = FI_REMOTE_READ | FI_REMOTE_WRITE;

struct Region {
  Region(fid_domain* domain, const void* address, size_t length, uint64_t access = remote_rights,
         Where where = {});
  Region(fid_domain* domain, std::span<const uint8_t> bytes, uint64_t access = remote_rights,
         Where where = {})
      : Region(domain, bytes.data(), bytes.size(), access, where) {}

  Owned<fid_mr> mr;
  Target target{};
};

class Endpoint {
 public:
  // Opens a domain of its own, unless it is given one.
  explicit Endpoint(const Options& options = {}, std::shared_ptr<Domain> shared = nullptr, Where where = {});
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint() { close(); }

  // Asserts an empty census, no unread completion and no traffic on the wrong link, and closes everything.
  void close(Where where = {});
  // Polls until the census is empty, and fails the test if it stays otherwise.
  void settle(Where where = {});
  // Closes the endpoint alone, with whatever is pending. Its CQ and domain stay open.
  void drop(Where where = {});

  [[nodiscard]] Name name() const;
  fi_addr_t insert(const Name& peer, Where where = {});

  // Reads the CQ once, and keeps what it finds in `completions`.
  void poll();
  void poll_for(Clock::duration time, Where where = {});
  template <class Condition>
  void poll_until(Condition done, Where where = {}) {
    while (!done()) step(where);
  }
  // Repeats a call while it gives FI_EAGAIN. Any other error is returned by try_post, and is fatal in post.
  template <class Call>
  [[nodiscard]] ssize_t try_post(Call call, Where where = {}) {
    ssize_t result = 0;
    while ((result = call()) == -FI_EAGAIN) step(where);
    return result;
  }
  template <class Call>
  void post(Call call, Where where = {}) {
    must(try_post(call, where), where);
  }

  // These take the oldest completion, or the oldest with that context. It may be an error.
  Completion next(Where where = {});
  Completion result(const void* context, Where where = {});
  // These abandon the test on an error.
  Completion complete(const void* context, Where where = {});
  void complete_all(size_t count, Where where = {});

  // Tagged messages and RMA. The context of each is its buffer's address.
  void start_send(fi_addr_t peer, std::span<const uint8_t> bytes, uint64_t tag = 0, Where where = {});
  void start_receive(fi_addr_t peer, std::span<uint8_t> bytes, uint64_t tag = 0, Where where = {});
  void start_write(fi_addr_t peer, std::span<const uint8_t> bytes, Target target, Where where = {});
  void start_read(fi_addr_t peer, std::span<uint8_t> bytes, Target target, Where where = {});
  void send(fi_addr_t peer, std::span<const uint8_t> bytes, uint64_t tag = 0, Where where = {});
  Completion receive(fi_addr_t peer, std::span<uint8_t> bytes, uint64_t tag = 0, Where where = {});
  // These return the completion's error code. A write is delivery-complete.
  [[nodiscard]] int write(fi_addr_t peer, std::span<const uint8_t> bytes, Target target, Where where = {});
  [[nodiscard]] int read(fi_addr_t peer, std::span<uint8_t> bytes, Target target, Where where = {});

  [[nodiscard]] fi_pinion_endpoint_stats stats() const;
  [[nodiscard]] fi_pinion_link_stats link_stats() const;  // of the link that the suite runs on
  [[nodiscard]] fi_pinion_link_stats link_stats(fi_pinion_link link) const;
  [[nodiscard]] std::string census() const;  // a line for each live request
  [[nodiscard]] fid_cntr* counter(uint64_t event) const { return counters_.at(event).get(); }

  // Of every endpoint that the calling thread has open.
  static void poll_all();
  static std::string describe_all();

  std::shared_ptr<Domain> home;
  fi_info* info;
  fid_domain* domain;
  fid_av* av = nullptr;
  fid_cq* cq = nullptr;
  fid_ep* ep = nullptr;
  std::deque<Completion> completions;
  Clock::duration settle_time = std::chrono::seconds(10);

 private:
  void open_queues(const Options& options);
  void step(Where where);

  size_t entry_bytes_;
  std::map<uint64_t, Owned<fid_cntr>> counters_;
};

}  // namespace pinion::test
