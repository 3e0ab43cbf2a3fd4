// The shared transmit and receive contexts of fi_endpoint(3).
#pragma once

#include <list>
#include <map>

#include "prov/objects/endpoint.h"

namespace pinion {

// Endpoints that only transmit share a port if they share one of these. It may close at any time: MPICH
// closes it after its domain, and Sandia OpenSHMEM before its endpoints.
class SharedTransmitContext final : public FidObject<SharedTransmitContext, fid_stx, FI_CLASS_STX_CTX> {
 public:
  // `attributes` may be null.
  SharedTransmitContext(Domain& domain, const fi_tx_attr* attributes, void* context);

  [[nodiscard]] bool belongs_to(const Domain& domain) const noexcept { return domain_ == &domain; }

 private:
  void release() override;

  const Domain* domain_;
};

// An endpoint without links, whose inbox gets the messages of all the endpoints that are bound to it.
class SharedReceiveContext final : public Endpoint {
 public:
  static SharedReceiveContext* from(struct fid* handle) noexcept;
  // `attributes` may be null.
  SharedReceiveContext(Domain& domain, const fi_rx_attr* attributes, void* context);

  int bind(struct fid* other, uint64_t flags) override;

  // These need the domain's lock, and then this one's, which has joined that of the endpoint.
  // `addresses` is null for a connected endpoint. Throws Refusal if the others have another.
  void check_addresses(const Av* addresses) const;
  void add(const Endpoint& endpoint, Av* addresses, const Bindings& bindings);
  void remove(const Endpoint& endpoint) noexcept;

 private:
  struct Sharer {
    const Endpoint* endpoint;
    Engine* engine;
    bool has_addresses;
    Bindings bindings;  // of its receives only
  };

  ProgressSource& start_engine(Bindings bindings) override;
  ssize_t receive_otherwise(const ReceiveOperation& operation) override;
  void choose_reporter() noexcept;

  AddressTable no_addresses_;
  Av* addresses_in_use_ = nullptr;
  std::list<Sharer> sharers_;          // oldest first
  std::map<Engine*, size_t> engines_;  // with the number of sharers that each serves
};

}  // namespace pinion
