#include "cli/signals.hpp"

#include <atomic>
#include <csignal>
#include <initializer_list>
#include <mutex>

namespace sheaf {
namespace {

std::atomic<bool> signalled = false;

void catch_signals() {
  for (const int signal : {SIGTERM, SIGUSR1, SIGINT}) {
    struct sigaction action{};
    action.sa_handler = [](int) { signalled = true; };
    action.sa_flags = static_cast<int>(signal == SIGINT ? SA_RESTART | SA_RESETHAND : SA_RESTART);
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace

bool stop_was_signalled() {
  static std::once_flag once;
  std::call_once(once, catch_signals);
  return signalled;
}

}  // namespace sheaf
