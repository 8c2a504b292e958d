"""The worker that quantctl starts. It reads one request, and answers in lines of JSON."""

import gc
import json
import logging
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

from quantd._errors import InvalidArgumentError
from quantd._model.confinement import confining
from quantd._model.request import Request, cause_of, say


def _leave_nothing(work: str) -> None:
    """quantctl may have been killed. This process then gets SIGTERM."""

    def end(number: int, _: object) -> None:
        shutil.rmtree(work, ignore_errors=True)
        os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hangup stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, end)


def _answer(request: Request) -> None:
    # Collecting takes a fifth of these imports' time, and finds nothing.
    gc.disable()
    with confining(request):
        import transformers

        from quantd._model import calibrate, evaluate

    gc.freeze()
    gc.enable()
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    say(result=(calibrate if request.command == "calibrate" else evaluate).run(request))


def main() -> None:
    # Whatever a model's code prints is no answer.
    sys.stdout = sys.stderr
    warnings.simplefilter("ignore")
    request = Request(**json.loads(Path(sys.argv[1]).read_bytes()))
    _leave_nothing(request.work)
    say(share=0)
    try:
        _answer(request)
    except InvalidArgumentError as error:
        say(refusal=str(error))
    except ImportError as error:
        say(refusal=f"{sys.executable}: {cause_of(error)}; pip install 'quantd[calibrate]'")
    except Exception as error:
        say(failure=cause_of(error))
    sys.stderr.flush()
    # Taking PyTorch down in good order costs a second or two.
    os._exit(0)


main()
