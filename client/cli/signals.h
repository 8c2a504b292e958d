// SIGINT, SIGTERM and SIGHUP, for a command that has something to clear up.
#pragma once

namespace quantd {

// The first signal is noted, and a second of its kind ends the process.
void CatchInterrupts();
// The last one's number, or zero.
int CaughtSignal();

}  // namespace quantd
