"""The worker that quantctl starts. It reads one request, and answers in lines of JSON."""

import gc
import json
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

from quantd._errors import InvalidArgumentError
from quantd._model.request import Request, say


def _leave_nothing(work: str) -> None:
    """quantctl may have been killed. This process then gets SIGTERM."""

    def end(number: int, _: object) -> None:
        shutil.rmtree(work, ignore_errors=True)
        os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hangup stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, end)


def main() -> None:
    # Whatever a model's code prints is no answer.
    sys.stdout = sys.stderr
    request = Request(**json.loads(Path(sys.argv[1]).read_bytes()))
    _leave_nothing(request.work)
    say(share=0)
    # Collecting takes a fifth of these imports' time, and finds nothing.
    gc.disable()
    try:
        import transformers

        from quantd._model import calibrate, evaluate
    except ImportError as error:
        return say(refusal=f"{sys.executable}: {error}; pip install 'quantd[calibrate]'")
    gc.freeze()
    gc.enable()
    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        say(result=(calibrate if request.command == "calibrate" else evaluate).run(request))
    except InvalidArgumentError as error:
        say(refusal=str(error))


main()
