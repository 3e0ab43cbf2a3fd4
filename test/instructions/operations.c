// Small operations between two endpoints of one thread, so that no poll is ever wasted and callgrind counts
// the same instructions each time. Each batch is dumped under its operation's name.
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <valgrind/callgrind.h>

#define MUST(call) must(call, #call)
// The verbs link frees its send queue only when it is polled.
#define POST(call)                                                          \
  do {                                                                      \
    ssize_t result;                                                         \
    while ((result = (call)) == -FI_EAGAIN) fi_cq_read(sender.cq, NULL, 0); \
    must(result, #call);                                                    \
  } while (0)

// A batch is short enough to fit between two timers, even under emulation. It is a multiple of 16, because
// receives are posted and sends signalled that many at a time.
enum { warm_up = 300, batches = 20, batch = 48 };

static struct side {
  struct fid_ep* endpoint;
  struct fid_cq* cq;
  fi_addr_t address;
  struct fi_context2 context;
  char buffer[4096];
} sender, receiver;

static struct fid_domain* domain;
static struct fid_av* av;
static uint64_t receiver_key;

static void must(ssize_t result, const char* call) {
  if (result >= 0) return;
  fprintf(stderr, "%s: %s\n", call, fi_strerror((int)-result));
  exit(1);
}

static void open_side(struct side* side, struct fi_info* info) {
  char name[64];
  size_t length = sizeof name;
  MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &side->cq, NULL));
  MUST(fi_endpoint(domain, info, &side->endpoint, NULL));
  MUST(fi_ep_bind(side->endpoint, &av->fid, 0));
  MUST(fi_ep_bind(side->endpoint, &side->cq->fid, FI_TRANSMIT | FI_RECV));
  MUST(fi_enable(side->endpoint));
  MUST(fi_getname(&side->endpoint->fid, name, &length));
  MUST(fi_av_insert(av, name, 1, &side->address, 0, NULL));
}

static void open_both_sides(void) {
  struct fi_info *hints = fi_allocinfo(), *info;
  struct fid_fabric* fabric;
  struct fid_mr* region;
  // Open MPI 5 always asks for FI_HMEM.
  hints->caps = FI_TAGGED | FI_DIRECTED_RECV | FI_RMA | FI_HMEM;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
  MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
  MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
  MUST(fi_domain(fabric, info, &domain, NULL));
  MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
  open_side(&sender, info);
  open_side(&receiver, info);
  MUST(fi_mr_reg(domain, receiver.buffer, sizeof receiver.buffer, FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
  receiver_key = fi_mr_key(region);
}

// Drives the other side only while that is needed.
static void await_completion(struct side* side, struct side* other) {
  struct fi_cq_tagged_entry entry;
  ssize_t count;
  while ((count = fi_cq_read(side->cq, &entry, 1)) == -FI_EAGAIN) fi_cq_read(other->cq, NULL, 0);
  MUST(count);
}

static void post_receive(size_t bytes) {
  MUST(fi_trecv(receiver.endpoint, receiver.buffer, bytes, NULL, sender.address, 7, 0, &receiver.context));
}

static void send_expected(size_t bytes) {
  post_receive(bytes);
  POST(fi_tsend(sender.endpoint, sender.buffer, bytes, NULL, receiver.address, 7, &sender.context));
  await_completion(&receiver, &sender);
  await_completion(&sender, &receiver);
}

static void send_8(void) { send_expected(8); }

static void send_4096(void) { send_expected(4096); }

// A sender that never polls fills its send queue, and how many injects then wait depends on timing.
static void inject(void) {
  static unsigned injects;
  if (++injects % 16 == 0) fi_cq_read(sender.cq, NULL, 0);
  POST(fi_tinject(sender.endpoint, sender.buffer, 8, receiver.address, 7));
}

static void inject_8(void) {
  post_receive(8);
  inject();
  await_completion(&receiver, &sender);
}

static void unexpected_8(void) {
  inject();
  fi_cq_read(receiver.cq, NULL, 0);
  post_receive(8);
  await_completion(&receiver, &sender);
}

static void write_8(void) {
  POST(fi_write(sender.endpoint, sender.buffer, 8, NULL, receiver.address, (uintptr_t)receiver.buffer,
                receiver_key, &sender.context));
  fi_cq_read(receiver.cq, NULL, 0);
  await_completion(&sender, &receiver);
}

static void count(const char* name, void (*operation)(void)) {
  for (int i = 0; i < warm_up; i++) operation();
  for (int round = 0; round < batches; round++) {
    CALLGRIND_TOGGLE_COLLECT;
    for (int i = 0; i < batch; i++) operation();
    CALLGRIND_TOGGLE_COLLECT;
    CALLGRIND_DUMP_STATS_AT(name);
  }
}

int main(void) {
  open_both_sides();
  count("send_8", send_8);
  count("send_4096", send_4096);
  count("inject_8", inject_8);
  count("unexpected_8", unexpected_8);
  count("write_8", write_8);
  printf("%d\n", batch);
  return 0;
}
