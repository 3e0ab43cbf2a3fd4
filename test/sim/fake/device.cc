// The fake libibverbs: devices, protection domains, memory regions and asynchronous events.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "test/sim/fake/objects.h"

#undef ibv_query_port
#undef ibv_reg_mr

namespace pinion::sim {
namespace {

constexpr size_t page_bytes = 4096;
// Unlike on most adapters the two keys differ, so that mixing them up shows.
constexpr uint32_t rkey_flip = 0x8000'0000;

Context& context_of(ibv_context* context) { return static_cast<Context&>(*context); }

// Four lanes of the fastest kind that the rate allows.
uint8_t lane_speed(unsigned gigabits) {
  constexpr std::pair<unsigned, uint8_t> speeds[] = {{400, 128}, {200, 64}, {100, 32},
                                                     {56, 16},   {40, 4},   {20, 2}};
  for (const auto& [rate, code] : speeds) {
    if ((gigabits == 0 ? 100 : gigabits) >= rate) return code;
  }
  return 1;
}

void unpin(MemoryRegion& region) {
  Nic& nic = *region.nic;
  // An adapter finishes the writes that it has acknowledged before it gives up their key.
  if (region.unplaced_writes != 0) {
    for (const auto& [serial, object] : region.process->objects) {
      if (auto* pair = dynamic_cast<QueuePair*>(object)) pair->place_all();
    }
  }
  if (region.pinned_bytes != 0) nic.regions.erase(region.lkey);
  nic.pinned_bytes -= std::exchange(region.pinned_bytes, 0);
}

ibv_mr* register_region(ibv_pd* pd, void* address, size_t length, uint64_t iova, unsigned access) {
  auto& domain = as<ProtectionDomain>(pd);
  Nic& nic = *domain.nic;
  if (nic.removed) return null_with(EIO);
  const bool remotely_writable = (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
  if (remotely_writable && (access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    return null_with(misuse(EINVAL, "ibv_reg_mr: remote write access needs local write access"));
  }
  const auto start = reinterpret_cast<uintptr_t>(address);
  if (length == 0 || start + length < start) return null_with(EINVAL);
  const uintptr_t first_page = start - start % page_bytes;
  const size_t bytes = (start + length - first_page + page_bytes - 1) / page_bytes * page_bytes;
  if (world().is_device_memory && world().is_device_memory(address)) return null_with(EFAULT);
  if (msync(reinterpret_cast<void*>(first_page), bytes, MS_ASYNC) != 0) return null_with(EFAULT);
  if (nic.regions.size() >= nic.profile.max_keys || bytes > nic.profile.max_pinned_bytes - nic.pinned_bytes ||
      world().random.chance(world().faults.registration_failure)) {
    ++world().totals.failed_registrations;
    return null_with(ENOMEM);
  }

  auto& region = create<MemoryRegion, ibv_mr>(*domain.process, &nic);
  region.context = pd->context;
  region.pd = pd;
  region.addr = address;
  region.length = length;
  region.iova = iova;
  region.access = access;
  region.pinned_bytes = bytes;
  do {
    region.lkey = static_cast<uint32_t>(world().random.between(1, rkey_flip - 1));
  } while (!nic.regions.try_emplace(region.lkey, &region).second);
  region.rkey = region.lkey ^ rkey_flip;
  nic.pinned_bytes += bytes;
  ++domain.users;
  return &region;
}

}  // namespace

MemoryRegion* region_by_rkey(Nic& nic, uint32_t rkey) {
  const auto found = nic.regions.find(rkey ^ rkey_flip);
  return found == nic.regions.end() ? nullptr : found->second;
}

bool MemoryRegion::is_stale(uint64_t address, uint64_t bytes) const {
  return std::ranges::any_of(
      replaced, [&](const auto& range) { return address < range.second && range.first < address + bytes; });
}

void MemoryRegion::on_process_death() { unpin(*this); }

Context::Context(Process& owner, Nic& opened) : ibv_context{} {
  own_device.nic = nic = &opened;
  process = &owner;
  own_device.node_type = IBV_NODE_CA;
  own_device.transport_type = IBV_TRANSPORT_IB;
  opened.name.copy(own_device.name, sizeof own_device.name - 1);
  std::string_view("/nonexistent").copy(own_device.ibdev_path, sizeof own_device.ibdev_path - 1);
  device = &own_device;
  cmd_fd = -1;
  async_fd = readiness.fd();
  num_comp_vectors = 1;
  install_queue_operations(ops);
}

void Context::raise(ibv_event_type type, QueuePair* queue_pair) {
  if (nic->removed) return;
  ibv_async_event& event =
      events.emplace_back(ibv_async_event{.element = {.qp = queue_pair}, .event_type = type});
  if (queue_pair == nullptr) event.element.port_num = 1;
  readiness.set(true);
}

bool names_queue_pair(const ibv_async_event& event) {
  const ibv_event_type type = event.event_type;
  return type != IBV_EVENT_DEVICE_FATAL && type != IBV_EVENT_PORT_ERR && type != IBV_EVENT_PORT_ACTIVE &&
         type != IBV_EVENT_GID_CHANGE;
}

Context& cm_context_of(Process& process, const Nic& nic) {
  if (process.cm_contexts.empty()) {
    for (Nic& each : process.node.nics)
      process.cm_contexts.push_back(std::make_shared<Context>(process, each));
  }
  return **std::ranges::find(process.cm_contexts, &nic, [](const auto& context) { return context->nic; });
}

ibv_gid gid_of(const Address& ip) {
  ibv_gid gid{};
  if (ip.family == AF_INET6) {
    std::memcpy(gid.raw, ip.ip.data(), sizeof gid.raw);
  } else {
    gid.raw[10] = gid.raw[11] = 0xff;
    std::memcpy(&gid.raw[12], ip.ip.data(), 4);
  }
  return gid;
}

Address ip_of(const ibv_gid& gid) {
  const bool is_v4 = gid.global.subnet_prefix == 0 && gid.raw[10] == 0xff && gid.raw[11] == 0xff;
  Address ip{.family = static_cast<uint16_t>(is_v4 ? AF_INET : AF_INET6)};
  std::memcpy(ip.ip.data(), &gid.raw[is_v4 ? 12 : 0], is_v4 ? 4 : sizeof gid.raw);
  return ip;
}

}  // namespace pinion::sim

using namespace pinion::sim;

ibv_device** ibv_get_device_list(int* num_devices) {
  const Call call;
  Process& process = call.process();
  auto** list = new ibv_device*[process.node.nics.size() + 1]();
  int count = 0;
  for (const Nic& nic : process.node.nics) {
    if (!nic.removed) list[count++] = cm_context_of(process, nic).device;
  }
  if (num_devices != nullptr) *num_devices = count;
  return list;
}

void ibv_free_device_list(ibv_device** list) {
  const Call call;
  delete[] list;
}

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

ibv_context* ibv_open_device(ibv_device* device) {
  const Call call;
  Nic& nic = *static_cast<ListedDevice*>(device)->nic;
  if (nic.removed) return null_with(ENODEV);
  const auto context = std::make_shared<Context>(call.process(), nic);
  world().adopt(static_cast<ibv_context*>(context.get()), context, call.process(), Context::name);
  return context.get();
}

int ibv_close_device(ibv_context* context) {
  const Call call;
  as<Context>(context);
  world().release(context);
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
  if (nic_of(context).removed) return EIO;
  const Profile& profile = nic_of(context).profile;
  ibv_device_attr& out = *device_attr = {};
  out.vendor_id = 0x02c9;  // any maker of hardware: none stands for Soft-RoCE
  out.max_mr_size = UINT64_MAX;
  out.page_size_cap = page_bytes;
  out.max_qp = profile.max_queue_pairs;
  out.max_qp_wr = profile.max_queue_depth;
  out.device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN;
  out.max_sge = profile.max_sge;
  out.max_sge_rd = profile.max_sge_rd;
  out.max_cq = out.max_mr = out.max_pd = 1 << 24;
  out.max_cqe = profile.max_cqe;
  out.max_qp_rd_atom = out.max_qp_init_rd_atom = profile.read_depth;
  out.max_res_rd_atom = profile.read_depth * profile.max_queue_pairs;
  if (profile.has_srq) {
    out.max_srq = 1 << 23;
    out.max_srq_wr = profile.max_queue_depth - 1;
    out.max_srq_sge = profile.max_sge;
  }
  out.max_pkeys = out.phys_port_cnt = 1;
  return 0;
}

int ibv_query_port(ibv_context* context, uint8_t port_num, _compat_ibv_port_attr* port_attr) {
  const Nic& nic = nic_of(context);
  if (nic.removed) return EIO;
  if (port_num != 1) return EINVAL;
  auto& out = *reinterpret_cast<ibv_port_attr*>(port_attr);
  out.state = nic.port_is_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
  out.lid = nic.lid;
  out.active_width = 2;
  out.active_speed = lane_speed(nic.profile.gigabits);
  out.max_mtu = IBV_MTU_4096;
  out.active_mtu = IBV_MTU_1024;
  out.gid_tbl_len = gid_table_length;
  out.max_msg_sz = nic.profile.max_message_bytes;
  out.pkey_tbl_len = 1;
  out.link_layer = nic.profile.is_infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  return 0;
}

int ibv_query_gid(ibv_context* context, uint8_t /*port_num*/, int index, ibv_gid* gid) {
  *gid = index == routable_gid_index ? gid_of(context_of(context).nic->ip) : ibv_gid{};
  if (index == link_local_gid_index) gid->raw[0] = 0xfe, gid->raw[1] = 0x80;
  return index < gid_table_length ? 0 : -1;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  const Call call;
  if (nic_of(context).removed) return null_with(EIO);
  auto& domain = create<ProtectionDomain, ibv_pd>(*context_of(context).process, &nic_of(context));
  domain.context = context;
  return &domain;
}

int ibv_dealloc_pd(ibv_pd* pd) {
  const Call call;
  if (as<ProtectionDomain>(pd).users != 0) return misuse(EBUSY, "ibv_dealloc_pd: the domain is in use");
  return release(pd, as<ProtectionDomain>(pd));
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  const Call call;
  return register_region(pd, addr, length, reinterpret_cast<uintptr_t>(addr), static_cast<unsigned>(access));
}

// Also what the header's macro calls when the compiler cannot see the access flags.
ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  const Call call;
  if ((iova ^ reinterpret_cast<uintptr_t>(addr)) % page_bytes != 0) return null_with(EINVAL);
  return register_region(pd, addr, length, iova, access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
  const Call call;
  if ((iova ^ offset) % page_bytes != 0)
    return null_with(misuse(EINVAL, "ibv_reg_dmabuf_mr: a misaligned iova"));
  void* pages = world().map_dmabuf ? world().map_dmabuf(fd, offset, length) : nullptr;
  if (pages == nullptr) return null_with(EOPNOTSUPP);
  ibv_mr* region = register_region(pd, pages, length, iova, static_cast<unsigned>(access));
  if (region != nullptr) as<MemoryRegion>(region).is_dmabuf = true;
  return region;
}

int ibv_dereg_mr(ibv_mr* mr) {
  const Call call;
  unpin(as<MemoryRegion>(mr));
  --as<ProtectionDomain>(mr->pd).users;
  return release(mr, as<MemoryRegion>(mr));
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  const Call call;
  Context& self = context_of(context);
  if (self.events.empty()) return self.readiness.nothing_to_read("ibv_get_async_event");
  *event = self.events.front();
  self.events.pop_front();
  self.readiness.set(!self.events.empty());
  if (names_queue_pair(*event)) ++as<QueuePair>(event->element.qp).unacknowledged_events;
  return 0;
}

void ibv_ack_async_event(ibv_async_event* event) {
  const Exclusive exclusive;
  if (names_queue_pair(*event)) --as<QueuePair>(event->element.qp).unacknowledged_events;
}

ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
int ibv_fork_init() { return 0; }
extern "C" int ibv_dontfork_range(void* /*base*/, size_t /*size*/) { return 0; }
extern "C" int ibv_dofork_range(void* /*base*/, size_t /*size*/) { return 0; }

const char* ibv_event_type_str(ibv_event_type event) {
  if (event == IBV_EVENT_DEVICE_FATAL) return "local catastrophic error";
  return event == IBV_EVENT_QP_LAST_WQE_REACHED ? "last WQE reached" : "work queue error";
}

const char* ibv_wc_status_str(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_SUCCESS:
      return "success";
    case IBV_WC_WR_FLUSH_ERR:
      return "work request flushed";
    case IBV_WC_RETRY_EXC_ERR:
      return "transport retry counter exceeded";
    case IBV_WC_RNR_RETRY_EXC_ERR:
      return "RNR retry counter exceeded";
    case IBV_WC_REM_ACCESS_ERR:
      return "remote access error";
    default:
      return "work request error";
  }
}
