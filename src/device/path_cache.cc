#include "device/path_cache.h"

#include <endian.h>

#include "base/error.h"
#include "observe/log.h"

namespace pinion {
namespace {

uint8_t exactly(uint8_t value) noexcept { return static_cast<uint8_t>(0x80U | value); }

// librdmacm gives a record unpacked, and the kernel takes it as the subnet manager sent it.
ibv_path_record pack(const ibv_sa_path_rec& path) noexcept {
  return {
      .dgid = path.dgid,
      .sgid = path.sgid,
      .dlid = path.dlid,
      .slid = path.slid,
      .flowlabel_hoplimit = htobe32(be32toh(path.flow_label) << 8U | path.hop_limit),
      .tclass = path.traffic_class,
      .reversible_numpath = static_cast<uint8_t>(path.reversible != 0 ? IBV_PATH_RECORD_REVERSIBLE | 1 : 1),
      .pkey = path.pkey,
      .qosclass_sl = htobe16(path.sl),
      .mtu = exactly(path.mtu),
      .rate = exactly(path.rate),
      .packetlifetime = exactly(path.packet_life_time)};
}

bool has_path(const rdma_cm_id& id) noexcept { return id.route.num_paths > 0; }

bool set_path(rdma_cm_id& id, const ibv_path_record& path) noexcept {
  ibv_path_data data{.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
                     .path = path};
  return rdma_set_option(&id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof data) == 0;
}

}  // namespace

bool PathCache::copy(const rdma_cm_id& from, rdma_cm_id& to) noexcept {
  return has_path(from) && have_same_ends(from, to) && set_path(to, pack(*from.route.path_rec));
}

PathCache::Ends PathCache::ends_of(const rdma_cm_id& id) noexcept {
  const rdma_ib_addr& ends = id.route.addr.addr.ibaddr;
  return {ends.sgid.global.subnet_prefix, ends.sgid.global.interface_id, ends.dgid.global.subnet_prefix,
          ends.dgid.global.interface_id, ends.pkey};
}

bool PathCache::apply(rdma_cm_id& id) noexcept {
  const auto found = paths_.find(ends_of(id));
  return found != paths_.end() && set_path(id, found->second);
}

void PathCache::remember(const rdma_cm_id& id) noexcept {
  if (!has_path(id)) return;
  if (!try_allocating([&] { paths_.insert_or_assign(ends_of(id), pack(*id.route.path_rec)); }))
    PINION_INFO("no memory to remember a path");
}

}  // namespace pinion
