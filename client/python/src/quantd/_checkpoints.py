"""quantctl's commands on whole checkpoints. Each returns the report that `--json` prints.

A keyword is the flag of that name, and any flag that is not spelled out here can be given so too.
A list repeats its flag, and None leaves it out. `progress` is called with how much is done and the
total, which start afresh for each stage of a job. With `remote=True`, the job runs on the host of
`server`, and its paths are that host's.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from quantd._errors import InvalidArgumentError
from quantd._jobs import run_remotely
from quantd._results import Progress, Report
from quantd._run_spec import run_here
from quantd._spec import spec_of

Location = str | os.PathLike[str]

# They say how to reach a daemon, and are no part of the job.
_REACHING = (
    "server devices reconnect_seconds tls_ca tls_cert tls_key tls_server_name token_file request_id"
)


def _run(
    command: str, keywords: dict[str, Any], progress: Progress | None, remote: bool | None
) -> Report:
    if progress is not None and not callable(progress):
        raise InvalidArgumentError(f"progress must be a function, not {progress!r}")
    if not isinstance(remote, bool | None):
        raise InvalidArgumentError(f"remote must be True or False, not {remote!r}")
    reaching = {name: keywords.pop(name, None) for name in _REACHING.split()}
    reaching = {name: value for name, value in reaching.items() if value is not None}
    if "request_id" in reaching and not remote:
        raise InvalidArgumentError("request_id needs remote=True")
    return (run_remotely if remote else run_here)(spec_of(command, keywords), reaching, progress)


def quantize_checkpoint(
    source: Location,
    destination: Location,
    *,
    format: str | None = None,
    recipe: str | None = None,
    size: str | int | None = None,
    errors: Location | None = None,
    settings: Mapping[str, str] | Sequence[str] = (),
    skip: Sequence[str] = (),
    dialect: str | None = None,
    kv_cache: str | None = None,
    loaders: Sequence[str] = (),
    gpus: Sequence[str] = (),
    statistics: Location | None = None,
    calibrate: bool = False,
    revision: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    remote: bool = False,
    progress: Progress | None = None,
    **flags: Any,
) -> Report:
    """`quantctl quantize`. `loaders` is its --for, `gpus` its --gpu, and `settings` its --set."""
    flags |= {"format": format, "recipe": recipe, "settings": settings, "skip": skip}
    flags |= {"dialect": dialect, "kv_cache": kv_cache, "loaders": loaders, "revision": revision}
    flags |= {"statistics": statistics, "calibrate": calibrate, "gpus": gpus}
    flags |= {"overwrite": overwrite, "dry_run": dry_run, "size": size, "errors": errors}
    return _run(
        "quantize", flags | {"source": source, "destination": destination}, progress, remote
    )


def dequantize_checkpoint(
    source: Location,
    destination: Location,
    *,
    dtype: str | None = None,
    overwrite: bool = False,
    remote: bool = False,
    progress: Progress | None = None,
    **flags: Any,
) -> Report:
    """`quantctl dequantize`."""
    flags |= {"dtype": dtype, "overwrite": overwrite}
    return _run(
        "dequantize", flags | {"source": source, "destination": destination}, progress, remote
    )


def verify_checkpoint(
    checkpoint: Location,
    *,
    against: Location | None = None,
    loaders: Sequence[str] = (),
    gpus: Sequence[str] = (),
    remote: bool = False,
    progress: Progress | None = None,
    **flags: Any,
) -> Report:
    """`quantctl verify`. A fault raises InvalidArgumentError, whose `report` has them all."""
    flags |= {"checkpoint": checkpoint, "against": against, "loaders": loaders, "gpus": gpus}
    return _run("verify", flags, progress, remote)


def calibrate(
    source: Location,
    statistics: Location,
    *,
    text: Location | None = None,
    split: str | None = None,
    column: str | None = None,
    tokens: int | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    remote: bool = False,
    progress: Progress | None = None,
    **flags: Any,
) -> Report:
    """`quantctl calibrate`."""
    flags |= {"text": text, "tokens": tokens, "trust_remote_code": trust_remote_code}
    flags |= {"split": split, "column": column}
    flags |= {"source": source, "statistics": statistics, "overwrite": overwrite}
    return _run("calibrate", flags, progress, remote)


def evaluate(
    checkpoint: Location,
    against: Location,
    *,
    text: Location | None = None,
    split: str | None = None,
    column: str | None = None,
    tokens: int | None = None,
    max_kl: float | None = None,
    gpus: Sequence[str] = (),
    trust_remote_code: bool = False,
    remote: bool = False,
    progress: Progress | None = None,
    **flags: Any,
) -> Report:
    """`quantctl evaluate`. Over `max_kl` it raises InvalidArgumentError, with its `report`."""
    flags |= {"text": text, "tokens": tokens, "trust_remote_code": trust_remote_code}
    flags |= {"split": split, "column": column}
    flags |= {"checkpoint": checkpoint, "against": against, "max_kl": max_kl, "gpus": gpus}
    return _run("evaluate", flags, progress, remote)
