"""The worker that quantctl starts. It reads one request, and answers in lines of JSON."""

import gc
import json
import logging
import sys
from pathlib import Path

from quantd._errors import InvalidArgumentError
from quantd._model.request import Request, say


def main() -> None:
    # Whatever a model's code prints is no answer.
    sys.stdout = sys.stderr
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
    request = Request(**json.loads(Path(sys.argv[1]).read_bytes()))
    try:
        say(result=(calibrate if request.command == "calibrate" else evaluate).run(request))
    except InvalidArgumentError as error:
        say(refusal=str(error))


main()
