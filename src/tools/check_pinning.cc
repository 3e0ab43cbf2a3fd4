// How much this process can pin, found by trying, and whether pins can be cached.
#include <fcntl.h>
#include <fmt/core.h>
#include <infiniband/verbs.h>
#include <linux/capability.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <cerrno>

#include "base/error.h"
#include "base/os/compat.h"
#include "base/os/pages.h"
#include "base/os/system.h"
#include "tools/advice.h"
#include "tools/doctor_report.h"
#include "tools/files.h"
#include "tools/probe.h"
#include "tools/text.h"
#include "tools/trial_domain.h"

namespace pinion {
namespace {

constexpr uint64_t trial_bytes = uint64_t{64} << 20;
// Below this, the queues for a handful of peers do not fit.
constexpr uint64_t least_bytes = uint64_t{1} << 20;
// Below this, the cache holds too little of a typical job's buffers.
constexpr uint64_t ample_bytes = uint64_t{1} << 30;

constexpr const char* userfaultfd_cure =
    "Allow the userfaultfd system call in the seccomp profile, or give the job access to /dev/userfaultfd. "
    "Or name a monitor that would work: FI_PINION_MONITOR=memhooks is safe if the program unmaps memory only "
    "through glibc.";

MemlockLimit read_memlock() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  const uint64_t capabilities =
      first_number(field_of(read_text("/proc/self/status"), "CapEff"), 16).value_or(0);
  // Root in a user namespace has the capability, but not where the kernel looks for it.
  const std::string uid_map = read_text("/proc/self/uid_map");
  const bool outermost = uid_map.empty() || uid_map.ends_with(" 4294967295");
  return {limit.rlim_cur, limit.rlim_max, outermost && ((capabilities >> CAP_IPC_LOCK) & 1) != 0};
}

std::string limit_text(const DoctorReport& report) {
  const MemlockLimit& limit = report.memlock;
  std::string text = "The limit is " + bytes_text(limit.soft_bytes);
  if (limit.hard_bytes != limit.soft_bytes)
    text += fmt::format(" (hard limit {})", bytes_text(limit.hard_bytes));
  if (!report.launcher.empty()) text += " under " + report.launcher;
  return limit.exempt && limit.soft_bytes != UINT64_MAX ? text + ", but CAP_IPC_LOCK lifts it for this user"
                                                        : text;
}

// Runs in a probe, whose exit releases everything.
ibv_pd* open_protection_domain(const std::string& name) {
  for (ibv_device** device = ibv_get_device_list(nullptr); device != nullptr && *device != nullptr;
       ++device) {
    if (name != ibv_get_device_name(*device)) continue;
    ibv_context* context = ibv_open_device(*device);
    ibv_pd* domain = context != nullptr ? ibv_alloc_pd(context) : nullptr;
    if (domain == nullptr) throw Error(errno, error_text(errno));
    return domain;
  }
  throw Error(ENODEV, "libibverbs has no driver for it");
}

uint64_t largest_registration(const std::string& device, uint64_t limit_bytes) {
  ibv_pd* domain = open_protection_domain(device);
  void* buffer = map_pages(trial_bytes);
  if (buffer == nullptr) throw Error(errno, error_text(errno));
  const auto page = static_cast<uint64_t>(getpagesize());
  for (uint64_t length = std::clamp(limit_bytes, page, trial_bytes); length >= page; length /= 2) {
    if (ibv_reg_mr(domain, buffer, length, IBV_ACCESS_LOCAL_WRITE) != nullptr) return length;
  }
  return 0;
}

void judge_memlock(uint64_t limit_bytes, uint64_t pinned, const std::string& device, DoctorReport& report) {
  const std::string text = fmt::format("{}. A trial on {} pinned {}", limit_text(report), device,
                                       pinned > 0 ? bytes_text(pinned) : "nothing");
  if (limit_bytes >= ample_bytes && pinned < trial_bytes) {
    report.add(
        pinned < least_bytes ? Severity::problem : Severity::warning, "memlock",
        fmt::format("{} of {}, so the adapter or the kernel refuses more.", text, bytes_text(trial_bytes)),
        "Look for other jobs that hold registrations (`rdma resource`), and at the kernel log.");
  } else if (pinned < least_bytes) {
    report.add(Severity::problem, "memlock", text + ": too little for a verbs job's queues.", memlock_cure);
  } else if (limit_bytes < ample_bytes) {
    report.add(Severity::warning, "memlock",
               text + ". Jobs will run, but pin large buffers piece by piece, and may not reach many peers.",
               memlock_cure);
  } else {
    report.add(Severity::ok, "memlock", text + ".");
  }
}

// Null leaves the choice to the settings. The answer is the monitor that started.
ProbeResult try_monitor(const char* name) {
  return Probe([name] {
           if (name != nullptr) set_variable("FI_PINION_MONITOR", name);
           const TrialDomain trial;
           fi_pinion_cache_stats stats{};
           must_succeed(trial.ops->cache_stats(trial.domain.get(), &stats, sizeof stats), "cache_stats");
           return std::string(stats.monitor);
         })
      .wait();
}

// The provider's warning begins by naming the setting, which here was the doctor's doing.
std::string monitor_refusal(const ProbeResult& result) {
  constexpr std::string_view lead = "cannot start: ";
  const size_t at = result.warnings.find(lead);
  return at != std::string::npos ? result.warnings.substr(at + lead.size()) : result.reason();
}

std::string open_userfaultfd() {
  if (syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY) >= 0) return {};
  if (syscall(SYS_userfaultfd, O_CLOEXEC) >= 0) return {};
  const int error = errno;
  const FileDescriptor device(open("/dev/userfaultfd", O_RDWR | O_CLOEXEC));
  if (ioctl(device.get(), USERFAULTFD_IOC_NEW, O_CLOEXEC) < 0) throw Error(error, error_text(error));
  return {};
}

// Without a device the provider starts no monitor, so only the kernel can be asked.
void check_userfaultfd(DoctorReport& report) {
  const ProbeResult result = Probe(open_userfaultfd).wait();
  report.add(result.ok ? Severity::ok : Severity::note, "monitor",
             fmt::format("None is needed without verbs. The kernel {}.",
                         result.ok ? "allows userfaultfd" : "refuses userfaultfd: " + result.text));
}

}  // namespace

void check_memlock(DoctorReport& report) {
  report.memlock = read_memlock();
  const uint64_t limit_bytes = report.memlock.exempt ? UINT64_MAX : report.memlock.soft_bytes;
  if (report.ports.empty()) {
    report.add(Severity::ok, "memlock", limit_text(report) + ". Shared memory pins nothing.");
    return;
  }
  const std::string device = split(report.ports.front(), ':').front();
  const ProbeResult result =
      Probe([&] { return std::to_string(largest_registration(device, limit_bytes)); }).wait();
  const uint64_t pinned = result.ok ? first_number(result.text).value_or(0) : 0;
  if (result.ok || limit_bytes < least_bytes) {
    judge_memlock(limit_bytes, pinned, device, report);
  } else {
    report.add(
        Severity::problem, "device", fmt::format("{} cannot be opened: {}.", device, result.reason()),
        "Install the adapter's user-space driver (ibverbs-providers on Debian), and try `ibv_devinfo`.");
  }
}

void check_monitors(const Settings& settings, DoctorReport& report) {
  if (report.ports.empty()) return check_userfaultfd(report);
  const ProbeResult chosen = try_monitor(nullptr);
  std::string others;
  for (const char* name : {"userfaultfd", "memhooks"}) {
    if (chosen.text == name || std::string_view(name) == name_of(settings.monitor)) continue;
    const ProbeResult result = try_monitor(name);
    others += result.ok ? fmt::format(" The {} monitor would work.", name)
                        : fmt::format(" The {} monitor does not work: {}.", name, monitor_refusal(result));
  }
  const bool named = settings.monitor != MonitorChoice::automatic;
  if (!chosen.ok && named) {
    report.add(Severity::problem, "monitor",
               fmt::format("The {} monitor does not work: {}.{}", name_of(settings.monitor),
                           monitor_refusal(chosen), others),
               "Unset FI_PINION_MONITOR and FI_MR_CACHE_MONITOR, so that Pinion takes one that works.");
  } else if (!chosen.ok) {
    report.add(Severity::problem, "monitor", fmt::format("No domain opens: {}.", chosen.reason()),
               "`FI_LOG_LEVEL=info fi_pingpong -p pinion` gives more detail.");
  } else if (chosen.text == "none") {
    report.add(Severity::warning, "monitor",
               "Nothing is cached, so every large transfer pins its buffer." + others,
               named || settings.cache_max_count == 0 || settings.cache_max_bytes == 0
                   ? advice_for(MissReason::no_monitor).cure
                   : userfaultfd_cure);
  } else {
    report.add(Severity::ok, "monitor", fmt::format("The cache uses {}.{}", chosen.text, others));
  }
}

}  // namespace pinion
