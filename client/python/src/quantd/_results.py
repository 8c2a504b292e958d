"""Turns a job's events into warnings, calls of `progress`, and a report or an exception."""

import json
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from quantd._errors import Error, InvalidArgumentError
from quantd._wire import Message

Progress = Callable[[int, int], object]
Report = dict[str, Any]

_MOST_FAULTS_SHOWN = 20


def follow(events: Iterable[Message], progress: Progress | None) -> Message | None:
    """Returns the result, unless the events end without one."""
    for event in events:
        if event.HasField("warning"):
            warnings.warn(event.warning, stacklevel=5)
        elif event.HasField("progress") and progress is not None:
            progress(event.progress.done, event.progress.total)
        elif event.HasField("result"):
            return event.result
    return None


def conclude(result: Message) -> Report:
    report: Report = json.loads(result.report or "{}")
    if result.code == 0:
        return report
    invalid = result.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    lines = [result.message, *report.get("faults", [])[:_MOST_FAULTS_SHOWN]]
    # The programs that quantctl starts say why they failed on its stderr.
    lines += [line for line in result.output.splitlines() if not line.startswith("quantctl: ")]
    error = (InvalidArgumentError if invalid else Error)("\n".join(lines))
    error.report = report or None
    raise error
