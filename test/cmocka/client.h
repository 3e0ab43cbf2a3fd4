/* A small C user of the provider: one endpoint that can send to itself. */
#ifndef PINION_TEST_CLIENT_H
#define PINION_TEST_CLIENT_H

#include <rdma/fi_ext_pinion.h>

struct client {
  struct fi_info* info;
  struct fid_fabric* fabric;
  struct fid_domain* domain;
  struct fid_av* av;
  struct fid_cq* cq;
  struct fid_ep* ep;
  struct fi_pinion_ops* ops;
  fi_addr_t self;
};

/* Both return 0 or a negative FI_E code. A client that fails to open is left closed. */
int client_open(struct client* client);
int client_close(struct client* client);

#endif
