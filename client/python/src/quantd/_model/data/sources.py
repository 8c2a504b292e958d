"""Finds the files of a data set: one file, a folder, or a repository on the Hub."""

import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub

from quantd._errors import Error, InvalidArgumentError
from quantd._model.data import files
from quantd._model.request import Request, cause_of, refusing

# No more of a set on the Hub is fetched, but for one file that is larger.
_MOST_FETCHED = 2 << 30
_READ_BY_FILE = {"text", "json", "csv", "parquet", "arrow"}
_BESIDE_IMAGES = [f"*.{kind}" for kind in ("json", "jsonl", "csv", "parquet")]


@dataclass
class Source:
    # With no part of the path that leads to it.
    name: str
    rows: Iterator[files.Row]
    # What the statistics record of it.
    facts: dict[str, Any] = field(default_factory=dict)


def _builder(request: Request, path: str) -> Any:
    options = {"name": request.subset or None, "cache_dir": request.work}
    try:
        builder = datasets.load_dataset_builder(path, **options)
    except ValueError as error:
        if "Config name is missing" not in str(error):
            raise
        names = ", ".join(datasets.get_dataset_config_names(path))
        raise InvalidArgumentError(
            f"{request.text} needs --subset: its subsets are {names}"
        ) from error
    # Images outnumber the file of records that names them.
    if builder.name == "imagefolder" and os.path.isdir(path):
        tables = sorted(one.name for kind in _BESIDE_IMAGES for one in Path(path).glob(kind))
        if tables and not any(name.startswith("metadata.") for name in tables):
            return datasets.load_dataset_builder(path, data_files=tables, **options)
    return builder


def _hub_builder(request: Request) -> Any:
    absent = f"{request.text}: No such file or directory"
    try:
        return _builder(request, f"hf://datasets/{request.text}")
    except datasets.exceptions.DatasetNotFoundError as error:
        raise InvalidArgumentError(f"{absent}, and on the Hub: {cause_of(error)}") from error
    except (ConnectionError, huggingface_hub.errors.HfHubHTTPError) as error:
        raise Error(f"{absent}, and the Hub does not answer: {cause_of(error)}") from error


def _split_of(request: Request, there: Sequence[str], preferred: Sequence[str]) -> str:
    wanted = [request.split] if request.split else [*preferred, *there[: len(there) == 1]]
    for name in wanted:
        if name in there:
            return name
    problem = f"has no split {request.split!r}" if request.split else "needs --split"
    raise InvalidArgumentError(f"{request.text} {problem}: its splits are {', '.join(there)}")


def _few_enough(addresses: list[str]) -> list[str]:
    """As many as may be fetched, from all over the set, in their order."""
    if len(addresses) == 1:
        return addresses
    hub, size = huggingface_hub.HfFileSystem(), 0
    chosen: set[str] = set()
    for address in random.Random(0).sample(addresses, len(addresses)):
        size += hub.size(address)
        if chosen and size > _MOST_FETCHED:
            break
        chosen.add(address)
    return [address for address in addresses if address in chosen]


def _guarded(rows: Iterator[files.Row], shown: str) -> Iterator[files.Row]:
    with refusing(shown):
        yield from rows


def _open_set(request: Request, splits: Sequence[str], on_hub: bool) -> Source:
    path = os.path.abspath(request.text)
    builder = _hub_builder(request) if on_hub else _builder(request, path)
    split = _split_of(request, [str(name) for name in builder.config.data_files], splits)
    every = list(builder.config.data_files[split])
    some = _few_enough(every) if on_hub else every
    facts: dict[str, Any] = {"split": split, "files": len(every), "files_read": len(some)}
    if builder.config.name != "default":
        facts["subset"] = builder.config.name
    if on_hub:
        facts["commit"] = every[0].partition("@")[2].partition("/")[0]
    if builder.name in _READ_BY_FILE:
        rows: Iterator[files.Row] = (
            row
            for file in some
            for row in files.rows_of_file(
                file, f"{request.text.rstrip('/')}/{os.path.basename(file)}", request.work
            )
        )
    else:
        # A file of metadata is small, and speaks of all the others.
        kept = {*some, *(one for one in every if os.path.basename(one).startswith("metadata."))}
        builder.config.data_files = {split: [one for one in every if one in kept]}
        table = builder.as_streaming_dataset(split)
        rows = _guarded(files.rows_of_table(table, request.text), request.text)
    return Source(request.text if on_hub else os.path.basename(path), rows, facts)


def open_source(request: Request, splits: Sequence[str]) -> Source:
    """With no --split, it takes the first of `splits` that a set has, or else its only one."""
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.disable_progress_bars()
    # It would ask a second service for column types, which the files have too.
    datasets.config.USE_PARQUET_EXPORT = False
    on_hub = not os.path.exists(request.text)
    if on_hub or os.path.isdir(request.text):
        with refusing(request.text):
            return _open_set(request, splits, on_hub)
    rows = files.rows_of_file(os.path.abspath(request.text), request.text, request.work)
    return Source(os.path.basename(request.text), rows)
