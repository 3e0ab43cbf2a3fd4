#include "test/gpu/gpu_ranks.h"

namespace pinion::test {

RankJob GpuJob::ranks() const {
  RankJob setup{.job = job};
  if (staged) setup.job.settings.insert({{"FI_PINION_GPU_IPC", "no"}, {"FI_PINION_GPU_DIRECT", "no"}});
  setup.options.caps |= FI_HMEM;
  setup.options.hints = [mode = descriptors ? FI_MR_HMEM : 0](fi_info& hints) {
    hints.domain_attr->mr_mode |= mode;
  };
  setup.prepare = [pretended = adapter](Process& /*process*/) {
    use_gpu();
    if (!uses_real_gpu()) pretend_adapter(pretended);
  };
  return setup;
}

Outcome run_on_gpus(const GpuJob& setup, const std::function<void(Rank&)>& body) {
  return run_ranks(setup.ranks(), body);
}

int register_cuda(fid_domain* domain, const void* address, size_t length, uint64_t access,
                  Owned<fid_mr>& region) {
  const iovec range{const_cast<void*>(address), length};
  const fi_mr_attr attributes{.mr_iov = &range, .iov_count = 1, .access = access, .iface = FI_HMEM_CUDA};
  fid_mr* opened = nullptr;
  const int result = fi_mr_regattr(domain, &attributes, 0, &opened);
  region.reset(opened);
  return result;
}

Buffer::Buffer(Endpoint& owner, Place where, size_t bytes, uint64_t rights)
    : Allocation(where, bytes),
      owner_(owner),
      described_(where != Place::host && (owner.info->domain_attr->mr_mode & FI_MR_HMEM) != 0) {
  const uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | rights;
  if (described_) {
    must(register_cuda(owner.domain, data(), size, access, region));
  } else if (rights != 0) {
    region = Region(owner.domain, data(), size, access).mr;
  }
}

void Buffer::start_send(fi_addr_t peer, size_t bytes, Where where) const {
  owner_.post(
      [&] { return fi_tsend(owner_.ep, data(), std::min(bytes, size), descriptor(), peer, 0, data()); },
      where);
}

void Buffer::start_receive(fi_addr_t peer, size_t bytes, Where where) const {
  owner_.post(
      [&] { return fi_trecv(owner_.ep, data(), std::min(bytes, size), descriptor(), peer, 0, 0, data()); },
      where);
}

void Buffer::send(fi_addr_t peer, size_t bytes, Where where) const {
  start_send(peer, bytes, where);
  owner_.complete(data(), where);
}

Completion Buffer::receive(fi_addr_t peer, size_t bytes, Where where) const {
  start_receive(peer, bytes, where);
  return owner_.complete(data(), where);
}

int Buffer::write(fi_addr_t peer, Target to, size_t bytes, Where where) const {
  bytes = std::min(bytes, size);
  owner_.post(
      [&] { return fi_write(owner_.ep, data(), bytes, descriptor(), peer, to.address, to.key, data()); },
      where);
  return owner_.result(data(), where).err;
}

int Buffer::read(fi_addr_t peer, Target from, size_t bytes, Where where) const {
  bytes = std::min(bytes, size);
  owner_.post(
      [&] { return fi_read(owner_.ep, data(), bytes, descriptor(), peer, from.address, from.key, data()); },
      where);
  return owner_.result(data(), where).err;
}

fi_pinion_gpu_stats gpu_stats(const Endpoint& endpoint) {
  fi_pinion_gpu_stats stats{};
  must(endpoint.home->ops->gpu_stats(&stats, sizeof stats));
  return stats;
}

fi_pinion_gpu_path gpu_path(const Endpoint& endpoint, const void* address) {
  fi_pinion_gpu_path path{};
  must(endpoint.home->ops->gpu_path(endpoint.domain, address, &path, sizeof path));
  return path;
}

fi_pinion_gpu_cache_stats cache_in_use(const Endpoint& endpoint) {
  return over_verbs() ? gpu_stats(endpoint).registration_cache : gpu_stats(endpoint).ipc_cache;
}

}  // namespace pinion::test
