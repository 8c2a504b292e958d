#include "client/cli/signals.h"

#include <atomic>
#include <csignal>
#include <initializer_list>

namespace quantd {
namespace {

std::atomic<int> caught = 0;

}  // namespace

void CatchInterrupts() {
  struct sigaction action{};
  action.sa_handler = [](int signal) { caught = signal; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  // Under nohup it stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  // A write over a limit on file size, or to a pipe that nobody reads, then fails as any other may.
  for (const int signal : {SIGXFSZ, SIGPIPE}) std::signal(signal, SIG_IGN);
}

int CaughtSignal() { return caught; }

}  // namespace quantd
