#include "client.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <string.h>
#include <sys/socket.h>

static int open_domain(struct client* c) {
  struct fi_info* hints = fi_allocinfo();
  if (hints == NULL) return -FI_ENOMEM;
  hints->caps = FI_TAGGED;
  hints->ep_attr->type = FI_EP_RDM;
  hints->fabric_attr->prov_name = strdup("pinion");
  int rc = fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &c->info);
  fi_freeinfo(hints);
  if (rc == 0) rc = fi_fabric(c->info->fabric_attr, &c->fabric, NULL);
  if (rc == 0) rc = fi_domain(c->fabric, c->info, &c->domain, NULL);
  if (rc == 0) rc = fi_open_ops(&c->domain->fid, FI_PINION_OPS, 0, (void**)&c->ops, NULL);
  return rc;
}

static int open_endpoint(struct client* c) {
  struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
  struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED};
  struct sockaddr_storage name;
  size_t length = sizeof name;
  int rc = fi_av_open(c->domain, &av_attr, &c->av, NULL);
  if (rc == 0) rc = fi_cq_open(c->domain, &cq_attr, &c->cq, NULL);
  if (rc == 0) rc = fi_endpoint(c->domain, c->info, &c->ep, NULL);
  if (rc == 0) rc = fi_ep_bind(c->ep, &c->av->fid, 0);
  if (rc == 0) rc = fi_ep_bind(c->ep, &c->cq->fid, FI_TRANSMIT | FI_RECV);
  if (rc == 0) rc = fi_enable(c->ep);
  if (rc == 0) rc = fi_getname(&c->ep->fid, &name, &length);
  if (rc == 0 && fi_av_insert(c->av, &name, 1, &c->self, 0, NULL) != 1) rc = -FI_EINVAL;
  return rc;
}

int client_open(struct client* c) {
  *c = (struct client){0};
  int rc = open_domain(c);
  if (rc == 0) rc = open_endpoint(c);
  if (rc != 0) client_close(c);
  return rc;
}

int client_close(struct client* c) {
  int rc = 0;
  if (c->ep != NULL) rc = fi_close(&c->ep->fid);
  if (rc == 0 && c->cq != NULL) rc = fi_close(&c->cq->fid);
  if (rc == 0 && c->av != NULL) rc = fi_close(&c->av->fid);
  if (rc == 0 && c->domain != NULL) rc = fi_close(&c->domain->fid);
  if (rc == 0 && c->fabric != NULL) rc = fi_close(&c->fabric->fid);
  fi_freeinfo(c->info);
  *c = (struct client){0};
  return rc;
}
