// Which path the traffic of each GPU takes on this node, as the provider's own self-test finds.
#include <fmt/core.h>

#include <array>

#include "base/error.h"
#include "base/os/cuda_api.h"
#include "base/os/files.h"
#include "tools/doctor_report.h"
#include "tools/probe.h"
#include "tools/text.h"
#include "tools/trial_domain.h"

namespace pinion {
namespace {

constexpr const char* topic = "gpu";

void must_work(const cuda::Api& api, cuda::Result result, const char* call) {
  if (result != cuda::success) throw Error(FI_EIO, fmt::format("{}: {}", call, api.name_of(result)));
}

// Its name, its two paths and the reason, separated by bars.
std::string describe_gpu(const cuda::Api& api, const TrialDomain& trial, int ordinal) {
  int device = 0;
  std::array<char, 96> name{};
  cuda::Context context = nullptr;
  cuda::Pointer memory = 0;
  must_work(api, api.device_get(&device, ordinal), "cuDeviceGet");
  must_work(api, api.device_name(name.data(), name.size() - 1, device), "cuDeviceGetName");
  must_work(api, api.primary_retain(&context, device), "cuDevicePrimaryCtxRetain");
  must_work(api, api.context_push(context), "cuCtxPushCurrent");
  must_work(api, api.allocate(&memory, size_t{2} << 20), "cuMemAlloc");
  fi_pinion_gpu_path path{};
  must_succeed(trial.ops->gpu_path(trial.domain.get(), cuda::address_of(memory), &path, sizeof path),
               "gpu_path");
  return fmt::format("{}|{}|{}|{}", name.data(), path.within_node, path.between_nodes, path.reason);
}

// A number of GPUs, or why there are none.
std::string count_gpus() {
  const cuda::Api* api = cuda::driver();
  if (api == nullptr) return cuda::driver_problem();
  int count = 0;
  const cuda::Result result = api->init(0);
  if (result == cuda::no_device) return "the driver finds no GPU";
  must_work(*api, result, "cuInit");
  must_work(*api, api->device_count(&count), "cuDeviceGetCount");
  return std::to_string(count);
}

std::string cure_for(const std::string& reason) {
  if (reason.find("FI_PINION_GPU_DIRECT") != std::string::npos) return "Unset that variable.";
  if (reason.find("wrong bytes") != std::string::npos || reason.find("did not arrive") != std::string::npos ||
      reason.find("loopback") != std::string::npos) {
    return "The PCIe fabric does not carry traffic between the two. Turn off ACS on their switches, boot "
           "with "
           "iommu=pt, or choose an adapter nearer to the GPU with FI_PINION_DEVICE.";
  }
  return "For dmabuf, use NVIDIA's open kernel modules, Linux 5.12 or later, and an adapter that supports "
         "it, "
         "such as mlx5. Or run `modprobe nvidia-peermem`.";
}

void report_gpu(int ordinal, const std::string& description, const Settings& settings, DoctorReport& report) {
  std::vector<std::string> parts = split(description, '|');
  parts.resize(4);
  const std::string& between = parts[2];
  const bool by_ipc = parts[1] == "ipc";
  std::string text = fmt::format("GPU {} ({}): {} within this node", ordinal, parts[0],
                                 by_ipc ? "CUDA IPC" : "staged through host memory");
  if (between == "staged") {
    return report.add(Severity::warning, topic,
                      fmt::format("{}, and staged through host memory between nodes ({}).", text, parts[3]),
                      cure_for(parts[3]));
  }
  if (between != "none") {
    text += fmt::format(", and direct access by the adapter ({}) between nodes",
                        between == "dmabuf" ? "dmabuf" : "peer memory");
  }
  if (by_ipc) return report.add(Severity::ok, topic, text + ".");
  report.add(Severity::warning, topic, text + ".",
             settings.gpu_ipc ? "The driver gives no IPC handles, as on some virtual GPUs. Use a whole GPU."
                              : "Unset FI_PINION_GPU_IPC.");
}

}  // namespace

// The driver is loaded only in children, since it does not survive a fork.
void check_gpus(const Settings& settings, DoctorReport& report) {
  if (!settings.gpu) return report.add(Severity::note, topic, "FI_PINION_GPU=no, so FI_HMEM is not offered.");
  const ProbeResult counted = Probe(count_gpus).wait();
  if (!counted.ok) {
    return report.add(
        Severity::warning, topic, fmt::format("NVIDIA's driver does not work: {}.", counted.reason()),
        "Jobs without GPU buffers are not affected. For the others, cure what `nvidia-smi` reports.");
  }
  const std::optional<uint64_t> count = first_number(counted.text);
  if (!count)
    return report.add(Severity::note, topic, fmt::format("There are no GPU buffers here: {}.", counted.text));
  for (int ordinal = 0; ordinal < static_cast<int>(*count); ++ordinal) {
    const ProbeResult result =
        Probe([ordinal] {
          count_gpus();
          return describe_gpu(*cuda::driver(), TrialDomain(find_provider(fi_version(), FI_MSG | FI_HMEM)),
                              ordinal);
        }).wait();
    if (result.ok) {
      report_gpu(ordinal, result.text, settings, report);
    } else {
      report.add(Severity::warning, topic,
                 fmt::format("GPU {} cannot be tried: {}.", ordinal, result.reason()),
                 "If another job holds it in exclusive mode, try again when that has ended.");
    }
  }
}

}  // namespace pinion
