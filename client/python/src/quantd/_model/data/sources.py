"""Finds the files of a data set: one file, a folder, an archive, or a repository on the Hub."""

import os
import random
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub

from quantd._errors import Error, InvalidArgumentError
from quantd._model import confinement
from quantd._model.data import files, folders
from quantd._model.request import Request, cause_of, refusing

# No more of a set on the Hub is fetched, but for one file that is larger.
_MOST_FETCHED = 2 << 30
_READ_BY_FILE = {"text", "json", "csv", "parquet", "arrow"}


@dataclass
class Source:
    rows: Iterator[files.Row]
    # What the statistics record of it.
    facts: dict[str, Any] = field(default_factory=dict)
    # Files that might be data, and are in no split.
    passed_over: list[str] = field(default_factory=list)


def _builder(request: Request, path: str) -> Any:
    try:
        return datasets.load_dataset_builder(path, request.subset or None, cache_dir=request.work)
    except ValueError as error:
        if "Config name is missing" not in str(error):
            raise
        names = ", ".join(datasets.get_dataset_config_names(path))
        raise InvalidArgumentError(
            f"{request.text} needs --subset: its subsets are {names}"
        ) from error


def _hub_builder(request: Request) -> Any:
    absent = f"{request.text}: No such file or directory"
    try:
        return _builder(request, f"hf://datasets/{request.text}")
    except datasets.exceptions.DatasetNotFoundError as error:
        raise InvalidArgumentError(f"{absent}, and on the Hub: {cause_of(error)}") from error
    except (ConnectionError, huggingface_hub.errors.HfHubHTTPError) as error:
        raise Error(f"{absent}, and the Hub does not answer: {cause_of(error)}") from error


def _split_of(request: Request, there: Sequence[str], preferred: Sequence[str]) -> str:
    if not there:
        raise InvalidArgumentError(f"{request.text} has no file of texts or records")
    wanted = [request.split] if request.split else [*preferred, *there[: len(there) == 1]]
    for name in wanted:
        if name in there:
            return name
    problem = f"has no split {request.split!r}" if request.split else "needs --split"
    raise InvalidArgumentError(f"{request.text} {problem}: its splits are {', '.join(there)}")


def _few_enough(addresses: list[str]) -> list[str]:
    """As many as may be fetched, from all over the set, in their order."""
    hub, size = huggingface_hub.HfFileSystem(), 0
    chosen: set[str] = set()
    for address in random.Random(0).sample(addresses, len(addresses)):
        size += hub.size(address)
        if chosen and size > _MOST_FETCHED:
            break
        chosen.add(address)
    return [address for address in addresses if address in chosen]


def _rows_of_files(
    request: Request, names: list[str], address: Callable[[str], str]
) -> Iterator[files.Row]:
    for name in names:
        shown = os.path.join(request.text, os.path.basename(name))
        confinement.check(address(name))
        yield from files.rows_of_file(address(name), shown, request.work)


def _rows_of_builder(request: Request, builder: Any, split: str) -> Iterator[files.Row]:
    with refusing(request.text):
        yield from files.rows_of_dataset(builder.as_streaming_dataset(split), request.text)


def _open_repository(request: Request, splits: Sequence[str], on_hub: bool) -> Source:
    builder = _hub_builder(request) if on_hub else _builder(request, os.path.abspath(request.text))
    split = _split_of(request, [str(name) for name in builder.config.data_files], splits)
    every = list(builder.config.data_files[split])
    for address in every:
        confinement.check(address)
    some = _few_enough(every) if on_hub else every
    facts: dict[str, Any] = {"split": split, "files": len(every), "files_read": len(some)}
    if builder.config.name != "default":
        facts["subset"] = builder.config.name
    if on_hub:
        facts["commit"] = every[0].partition("@")[2].partition("/")[0]
    if builder.name in _READ_BY_FILE:
        return Source(_rows_of_files(request, some, str), facts)
    # A file of metadata is small, and speaks of all the others.
    kept = {*some, *(one for one in every if os.path.basename(one).startswith("metadata."))}
    builder.config.data_files = {split: [one for one in every if one in kept]}
    return Source(_rows_of_builder(request, builder, split), facts)


def _open_files(
    request: Request, splits: Sequence[str], names: list[str], address: Callable[[str], str]
) -> Source:
    if request.subset:
        raise InvalidArgumentError(f"{request.text} has no README.md that names subsets")
    found, others = folders.splits_of(names)
    split = _split_of(request, list(found), splits)
    facts = {"split": split, "files": len(found[split]), "files_read": len(found[split])}
    return Source(_rows_of_files(request, found[split], address), facts, others)


def _describes_its_files(folder: str) -> bool:
    card = Path(folder, "README.md")
    if os.path.isdir(folder):
        confinement.check(str(card))
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def open_source(request: Request, splits: Sequence[str]) -> Source:
    """With no --split, it takes the first of `splits` that a set has, or else its only one."""
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.disable_progress_bars()
    # It would ask a second service for column types, which the files have too.
    datasets.config.USE_PARQUET_EXPORT = False
    # It would put a counter for PyTorch's loaders in /dev/shm, where a remote job may not write.
    datasets.config.TORCH_AVAILABLE = False
    path = os.path.abspath(request.text)
    with refusing(request.text):
        if not os.path.exists(path) or _describes_its_files(path):
            return _open_repository(request, splits, on_hub=not os.path.exists(path))
        if os.path.isdir(path):
            names = list(folders.names_in(path))
            return _open_files(request, splits, names, lambda name: os.path.join(path, name))
        if path.lower().endswith(".zip"):
            with zipfile.ZipFile(path) as archive:
                names = [one.filename for one in archive.infolist() if not one.is_dir()]
            return _open_files(request, splits, names, lambda name: f"zip://{name}::{path}")
    confinement.check(path)
    return Source(files.rows_of_file(path, request.text, request.work))
