// A scalable endpoint. Its transmit and receive contexts with one index share an engine, on a port of their
// own: the endpoint's plus that index.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "prov/objects/endpoint.h"

namespace pinion {

// As an Endpoint it is never enabled, so it keeps a name, bindings and options, and refuses transfers.
class ScalableEndpoint final : public Endpoint {
 public:
  ScalableEndpoint(Domain& domain, const fi_info& info, void* context);
  ~ScalableEndpoint() override;

  int bind(struct fid* other, uint64_t flags) override;
  int control(int command, void* argument) override;

 private:
  class Context;
  class ContextPort;

  // The two contexts with one index.
  struct Pair {
    std::optional<HeldPort> held;
    std::shared_ptr<ContextPort> port;  // from the first fi_enable of either until the endpoint closes
    uint64_t open_sides = 0;            // FI_TRANSMIT and FI_RECV
  };

  void take_name(const Address& wanted) override;
  template <class Attributes>
  int open_context(int index, Attributes* wanted, fid_ep** opened, void* context);
  // Under the domain's lock.
  const std::shared_ptr<ContextPort>& port_of(uint16_t index);
  void release() override;

  const uint64_t caps_;
  const uint32_t address_format_;
  fi_tx_attr transmit_attributes_{};
  fi_rx_attr receive_attributes_{};
  size_t transmit_count_ = 1;
  size_t receive_count_ = 1;
  std::vector<Pair> pairs_;
};

}  // namespace pinion
