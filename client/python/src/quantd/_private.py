"""A daemon for one client."""

import os
import secrets
import subprocess
import weakref
from pathlib import Path

from quantd import _programs
from quantd._errors import InvalidArgumentError, UnavailableError


def _stop(process: "subprocess.Popen[str]", socket: Path, owner: int) -> None:
    if os.getpid() == owner:
        process.terminate()
        process.communicate()
        # The daemon removes it, unless it was killed.
        socket.unlink(missing_ok=True)


class PrivateDaemon:
    """It stops with `stop`, when this is collected, or when the process ends in any way."""

    def __init__(self, devices: str) -> None:
        program = _programs.find("quantd")
        # A socket's path has about a hundred bytes, which $TMPDIR may use up.
        socket = Path(f"/tmp/quantd-{secrets.token_hex(8)}.sock")
        self.address = f"unix:{socket}"
        flags = "--socket-mode=600 --metrics-listen=off --grace-seconds=0 --quiet --no-request-log"
        # A fork holds the pipe open, and the parent may end before the daemon has looked for it.
        flags += " --stop-with-stdin --stop-with-parent"
        process = subprocess.Popen(
            [program, "--listen", self.address, f"--devices={devices}", *flags.split()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Ctrl-C in a notebook or a shell is for the caller alone.
            start_new_session=True,
        )
        self.stop = weakref.finalize(self, _stop, process, socket, os.getpid())
        assert process.stdout is not None
        if not process.stdout.readline().startswith("ready "):
            kind = InvalidArgumentError if process.wait() == 2 else UnavailableError
            self.stop()
            raise kind("the private daemon did not start; it has said why on stderr")
