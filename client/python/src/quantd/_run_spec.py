"""Runs a job in `quantctl run-spec`, and follows its events."""

import json
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import grpc
from google.protobuf import json_format

from quantd import _programs
from quantd._errors import Error, InvalidArgumentError
from quantd._spec import as_texts, spec_of
from quantd._wire import Message, pb

Progress = Callable[[int, int], object]
Report = dict[str, Any]

# They say how to reach a daemon, and are no part of the job.
_DAEMON_KEYWORDS = (
    "server",
    "devices",
    "tls_ca",
    "tls_cert",
    "tls_key",
    "tls_server_name",
    "token_file",
)
_MOST_FAULTS_SHOWN = 20


def _follow(lines: Iterable[bytes], progress: Progress | None) -> Message | None:
    """Returns the result, unless the events end without one."""
    for line in lines:
        event = json_format.Parse(line, pb.JobEvent(), ignore_unknown_fields=True)
        if event.HasField("warning"):
            warnings.warn(event.warning, stacklevel=4)
        elif event.HasField("progress") and progress is not None:
            progress(event.progress.done, event.progress.total)
        elif event.HasField("result"):
            return event.result
    return None


def _conclude(result: Message, complaints: str) -> Report:
    report: Report = json.loads(result.report or "{}")
    if result.code == 0:
        return report
    invalid = result.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    lines = [result.message, *report.get("faults", [])[:_MOST_FAULTS_SHOWN]]
    # The programs that quantctl starts say why they failed on its stderr.
    lines += [line for line in complaints.splitlines() if not line.startswith("quantctl: ")]
    error = (InvalidArgumentError if invalid else Error)("\n".join(lines))
    error.report = report or None
    raise error


def run(command: str, keywords: Mapping[str, object], progress: Progress | None) -> Report:
    if progress is not None and not callable(progress):
        raise InvalidArgumentError(f"progress must be a function, not {progress!r}")
    spec = spec_of(command, {k: v for k, v in keywords.items() if k not in _DAEMON_KEYWORDS})
    arguments = [_programs.find("quantctl"), "run-spec"]
    for keyword in _DAEMON_KEYWORDS:
        if (value := keywords.get(keyword)) is not None:
            # A GPU may be named by its number.
            values = as_texts(keyword, str(value) if type(value) is int else value)
            arguments += [f"--{keyword.replace('_', '-')}={one}" for one in values]
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(json_format.MessageToJson(spec).encode())
        given.seek(0)
        with subprocess.Popen(
            arguments, stdin=given, stdout=subprocess.PIPE, stderr=said, env=_programs.environment()
        ) as process:
            try:
                result = _follow(process.stdout or (), progress)
            except BaseException:
                process.terminate()
                raise
        said.seek(0)
        complaints = said.read().decode(errors="replace").strip()
    if result is not None:
        return _conclude(result, complaints)
    kind = InvalidArgumentError if process.returncode == 2 else Error
    raise kind(complaints or f"{command} was ended, with code {process.returncode}")
