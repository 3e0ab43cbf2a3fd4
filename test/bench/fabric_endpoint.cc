#include "test/bench/fabric_endpoint.h"

#include <rdma/fi_cm.h>

#include <cstring>

namespace pinion::bench {

FabricEndpoint::FabricEndpoint(const std::string& provider, uint64_t caps, uint64_t send_flags,
                               fi_threading threading, const FabricEndpoint* sibling) {
  fi_info* hints = fi_allocinfo();
  hints->caps = caps;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->op_flags = send_flags;
  hints->domain_attr->threading = threading;
  hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->fabric_attr->prov_name = strdup(provider.c_str());
  const int result = fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints, &info);
  fi_freeinfo(hints);
  check(result, "fi_getinfo");

  fi_av_attr av_attr{.type = FI_AV_TABLE};
  fi_cq_attr cq_attr{.format = FI_CQ_FORMAT_TAGGED};
  if (sibling != nullptr) {
    domain_ = sibling->domain_;
  } else {
    check(fi_fabric(info->fabric_attr, &fabric_, nullptr), "fi_fabric");
    check(fi_domain(fabric_, info, &domain_, nullptr), "fi_domain");
  }
  check(fi_av_open(domain_, &av_attr, &av, nullptr), "fi_av_open");
  check(fi_cq_open(domain_, &cq_attr, &cq_, nullptr), "fi_cq_open");
  check(fi_endpoint(domain_, info, &ep, nullptr), "fi_endpoint");
  check(fi_ep_bind(ep, &av->fid, 0), "fi_ep_bind");
  check(fi_ep_bind(ep, &cq_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  check(fi_enable(ep), "fi_enable");
}

FabricEndpoint::~FabricEndpoint() {
  for (fid* object : {&ep->fid, &cq_->fid, &av->fid}) fi_close(object);
  if (fabric_ != nullptr) {
    fi_close(&domain_->fid);
    fi_close(&fabric_->fid);
  }
  fi_freeinfo(info);
}

FabricEndpoint::Name FabricEndpoint::name() const {
  Name own{};
  size_t bytes = own.size();
  check(fi_getname(&ep->fid, own.data(), &bytes), "fi_getname");
  return own;
}

fi_addr_t FabricEndpoint::insert(const Name& peer) {  // NOLINT(*-make-member-function-const): it changes `av`
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  check(fi_av_insert(av, peer.data(), 1, &index, 0, nullptr) - 1, "fi_av_insert");
  return index;
}

fi_addr_t FabricEndpoint::meet(const SideChannel& other) {
  const fi_addr_t peer = insert(other.swap(name()));
  other.swap(true);
  return peer;
}

fi_addr_t FabricEndpoint::meet_itself() { return insert(name()); }

fid_mr* FabricEndpoint::register_memory(void* address, size_t bytes) {
  fid_mr* region = nullptr;
  check(fi_mr_reg(domain_, address, bytes, FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0,
                  &region, nullptr),
        "fi_mr_reg");
  return region;
}

void FabricEndpoint::fail_with_completion(ssize_t result) {
  fi_cq_err_entry error{};
  if (result == -FI_EAVAIL && fi_cq_readerr(cq_, &error, 0) > 0) result = -error.err;
  check(result, "an operation failed");
}

}  // namespace pinion::bench
