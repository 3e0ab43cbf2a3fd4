// Measures UCX on one node with the loops of fabric_bench, through UCP's tagged calls.
#include <ucp/api/ucp.h>

#include "test/bench/pair_tests.h"

namespace pinion::bench {
namespace {

void must(ucs_status_t status, const char* call) {
  if (status != UCS_OK) throw std::runtime_error(std::string(call) + ": " + ucs_status_string(status));
}

// The process ends without closing it, since closing needs the other side to poll.
class Ucx {
 public:
  explicit Ucx(const SideChannel& other) {
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    const ucp_worker_params_t threads{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_context_h context = nullptr;
    ucp_address_t* address = nullptr;
    size_t bytes = 0;
    must(ucp_init(&features, nullptr, &context), "ucp_init");
    must(ucp_worker_create(context, &threads, &worker_), "ucp_worker_create");
    must(ucp_worker_get_address(worker_, &address, &bytes), "ucp_worker_get_address");
    std::array<char, 8192> name{};
    std::memcpy(name.data(), address, std::min(bytes, name.size()));
    name = other.swap(name);
    const ucp_ep_params_t peer{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                               .address = reinterpret_cast<ucp_address_t*>(name.data())};
    must(ucp_ep_create(worker_, &peer, &peer_), "ucp_ep_create");
    sending_.cb.send = [](void* request, ucs_status_t status, void* self) {
      complete(request, status, self);
    };
    receiving_.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t* /*info*/,
                            void* self) { complete(request, status, self); };
    for (ucp_request_param_t* call : {&sending_, &receiving_}) {
      call->op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
      call->user_data = this;
    }
  }
  Ucx(const Ucx&) = delete;

  void send(const void* data, size_t bytes, uint64_t tag) {
    note(ucp_tag_send_nbx(peer_, data, bytes, tag, &sending_));
  }
  void receive(void* data, size_t bytes, uint64_t tag) {
    note(ucp_tag_recv_nbx(worker_, data, bytes, tag, UINT64_MAX, &receiving_));
  }
  void poll() { ucp_worker_progress(worker_); }
  void wait(uint64_t still_open) {
    while (open_ > still_open) poll();
  }

 private:
  static void complete(void* request, ucs_status_t status, void* self) {
    if (status != UCS_OK) std::abort();
    --static_cast<Ucx*>(self)->open_;
    ucp_request_free(request);
  }
  void note(ucs_status_ptr_t request) {
    if (UCS_PTR_IS_ERR(request)) must(UCS_PTR_STATUS(request), "posting an operation");
    if (request != nullptr) ++open_;
  }

  ucp_worker_h worker_ = nullptr;
  ucp_ep_h peer_ = nullptr;
  ucp_request_param_t sending_{}, receiving_{};
  uint64_t open_ = 0;
};

}  // namespace
}  // namespace pinion::bench

int main(int argc, char** argv) {
  using namespace pinion::bench;
  return run_benchmark("usage: ucx_bench TEST SIZE:COUNT...\n", [&] {
    const auto tests = pair_tests<Ucx>();
    if (argc < 2 || !tests.contains(argv[1])) throw std::invalid_argument("no such test");
    run_pair<Ucx>([](const SideChannel& other, auto use) { use(Ucx(other)); }, tests.at(argv[1]),
                  parse_cases(argv + 2));
  });
}
