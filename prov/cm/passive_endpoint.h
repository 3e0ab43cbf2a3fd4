// The listening side of FI_EP_MSG.
#pragma once

#include <rdma/fi_cm.h>

#include <memory>

#include "prov/address_format.h"
#include "prov/cm/handshake.h"
#include "prov/objects/eq.h"

namespace pinion {

class Listener;

// The handle of an FI_CONNREQ event. It may outlive its passive endpoint.
class ConnectionRequest : public fid {
 public:
  ConnectionRequest(std::shared_ptr<Listener> listener, const Address& from, uint64_t given_token,
                    const Address& to);

  // Null unless `handle` is a request that has not been answered.
  static std::shared_ptr<ConnectionRequest> find(const fid* handle);

  // All of these take the listener's lock, so the caller holds no domain's.
  // Reserves the request for the endpoint of this name. Throws Refusal if another has it.
  void claim(const Address& server);
  // False if it has been rejected.
  bool hand_over();
  // False if it has been answered.
  bool reject(const std::string& data);

  const Address client;
  const uint64_t token;
  const Address listener_name;

 private:
  friend class Listener;

  std::shared_ptr<Listener> listener_;
  std::optional<Address> server_;
  bool answered_ = false;
  bool rejected_ = false;
};

class PassiveEndpoint final : public FidObject<PassiveEndpoint, fid_pep, FI_CLASS_PEP> {
 public:
  PassiveEndpoint(Fabric& fabric, const fi_info& info, void* context);

  // As from(), for a handle that may be stale.
  static PassiveEndpoint* find(struct fid* handle);

  int bind(struct fid* other, uint64_t flags) override;
  int control(int command, void* argument) override;
  // Frees its port for an active endpoint to take, and returns its name.
  Address release_port();

 private:
  int set_name(void* address, size_t length);
  int get_name(void* address, size_t* length);
  int listen();
  int reject(struct fid* handle, const void* data, size_t length);
  void release() override;

  Use<Fabric> fabric_;
  AddressFormat format_;
  Use<Eq> events_;
  std::shared_ptr<Listener> listener_;
  OpenObjects<PassiveEndpoint>::Entry entry_{*this};
};

}  // namespace pinion
