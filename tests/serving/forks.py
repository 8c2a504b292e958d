"""Runs a function in a process of its own, since an engine cannot be stopped and may crash."""

import json
import os
import signal
import sys
import tempfile
import traceback

# A first kernel of some kinds takes over a minute to compile.
_MOST_SECONDS = 300


class ForkError(Exception):
    """Its text is all that the process printed."""


def in_fork(function, *arguments, **options):
    """The function's result, which JSON must be able to hold, and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log, tempfile.TemporaryFile("w+") as out:
        sys.stdout.flush()
        child = os.fork()
        if child == 0:
            code = 1
            try:
                signal.alarm(_MOST_SECONDS)
                for stream in (1, 2):
                    os.dup2(log.fileno(), stream)
                json.dump(function(*arguments, **options), out)
                out.flush()
                code = 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        if code != 0:
            raise ForkError(log.read() + (f"\nended by signal {-code}" if code < 0 else ""))
        out.seek(0)
        return json.load(out), log.read()
