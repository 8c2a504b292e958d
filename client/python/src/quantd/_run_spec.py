"""Runs a job on this host, in `quantctl run-spec`."""

import subprocess
import tempfile
from collections.abc import Mapping

from google.protobuf import json_format

from quantd import _programs
from quantd._errors import Error, InvalidArgumentError
from quantd._results import Progress, Report, conclude, follow
from quantd._spec import as_texts
from quantd._wire import Message, pb


def run_here(spec: Message, reaching: Mapping[str, object], progress: Progress | None) -> Report:
    """`reaching` has the keywords that are no part of the spec, and were given."""
    arguments = [_programs.find("quantctl"), "run-spec"]
    for keyword, value in reaching.items():
        # A GPU may be named by its number.
        values = as_texts(keyword, str(value) if type(value) is int else value)
        arguments += [f"--{keyword.replace('_', '-')}={one}" for one in values]
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(json_format.MessageToJson(spec).encode())
        given.seek(0)
        with subprocess.Popen(
            arguments, stdin=given, stdout=subprocess.PIPE, stderr=said, env=_programs.environment()
        ) as process:
            events = (
                json_format.Parse(line, pb.JobEvent(), ignore_unknown_fields=True)
                for line in process.stdout or ()
            )
            try:
                result = follow(events, progress)
            except BaseException:
                process.terminate()
                raise
        said.seek(0)
        complaints = said.read().decode(errors="replace").strip()
    if result is not None:
        result.output = complaints
        return conclude(result)
    kind = InvalidArgumentError if process.returncode == 2 else Error
    raise kind(
        complaints or f"{spec.WhichOneof('command')} was ended, with code {process.returncode}"
    )
