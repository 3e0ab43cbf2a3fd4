// The handler behind FaultGuard, which stands in for the program's own.
#include "base/os/fault_guard.h"

#include <ucontext.h>

#include <array>
#include <csignal>
#include <mutex>

#include "base/error.h"

namespace pinion {

struct FaultHandler {
  static inline std::array<struct sigaction, 2> earlier{};

  static struct sigaction& earlier_for(int number) noexcept { return earlier[number == SIGBUS ? 1 : 0]; }

  static void handle(int number, siginfo_t* details, void* context) {
    auto* landing = static_cast<sigjmp_buf*>(pthread_getspecific(FaultGuard::landing_key_));
    if (landing == nullptr || details->si_code <= 0) return pass_on(number, details, context);
    pthread_setspecific(FaultGuard::landing_key_, nullptr);
    pthread_sigmask(SIG_SETMASK, &static_cast<ucontext_t*>(context)->uc_sigmask, nullptr);
    siglongjmp(*landing, 1);  // NOLINT(cert-err52-cpp)
  }

  static void pass_on(int number, siginfo_t* details, void* context) {
    const struct sigaction action = earlier_for(number);
    const bool was_sent = details->si_code <= 0;
    if (action.sa_handler == SIG_IGN && was_sent) return;
    const bool fatal = action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN;
    if (fatal || (action.sa_flags & SA_RESETHAND) != 0) std::ignore = std::signal(number, SIG_DFL);
    // A fault comes again on return, and so leaves the core file that it would have.
    if (fatal && was_sent) std::ignore = std::raise(number);
    if (fatal) return;
    (action.sa_flags & SA_SIGINFO) != 0 ? action.sa_sigaction(number, details, context)
                                        : action.sa_handler(number);
  }

  // With the earlier handler's mask and flags. Runtimes with small stacks insist on SA_ONSTACK.
  static void install(int number) noexcept {
    sigaction(number, nullptr, &earlier_for(number));
    struct sigaction action = earlier_for(number);
    action.sa_sigaction = handle;
    action.sa_flags = (action.sa_flags & (SA_NODEFER | SA_RESTART)) | SA_SIGINFO | SA_ONSTACK;
    sigaction(number, &action, nullptr);
  }
};

void FaultGuard::install() {
  static constinit std::once_flag once;
  std::call_once(once, [] {
    if (const int code = pthread_key_create(&landing_key_, nullptr))
      throw Error(code, "the process has used up its thread-specific keys");
    FaultHandler::install(SIGSEGV);
    FaultHandler::install(SIGBUS);
    installed_.store(true, std::memory_order_release);
  });
}

}  // namespace pinion
