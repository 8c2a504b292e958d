"""What quantctl asks of the worker, and how that answers.

client/checkpoint/calibration/worker.cc is its peer.
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from quantd._errors import Error, InvalidArgumentError

# What client/checkpoint/calibration/listing.cc gives.
Listing = dict[str, Any]


@dataclass
class Request:
    command: str
    model: Listing
    # A folder for the worker's own files.
    work: str
    # The flags of these names. Each is empty or zero if it was not given.
    text: str = ""
    split: str = ""
    subset: str = ""
    column: str = ""
    tokens: int = 0
    trust_remote_code: bool = False
    on_cpu: bool = False
    # What base/reach.h allows a job on a daemon's host. None for any other.
    reach: dict[str, Any] | None = None
    hub_token_file: str = ""
    # To calibrate: the file to write, and quantctl's part of its metadata.
    statistics: str = ""
    no_backward: bool = False
    about: dict[str, Any] = field(default_factory=dict)
    # To evaluate.
    original: Any = None


def say(**members: Any) -> None:
    """One of `share`, `warning`, `refusal`, `failure` and `result`."""
    print(json.dumps(members), file=sys.__stdout__, flush=True)


def cause_of(error: BaseException) -> str:
    """In one line."""
    text = " ".join(str(error).split())[:500]
    return text if text and not isinstance(error, LookupError) else repr(error)


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """For a library's work on the user's files, where any exception is a fault of those."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except (ConnectionError, TimeoutError) as error:
        raise Error(f"{what}: {cause_of(error)}") from error
    except Exception as error:
        raise InvalidArgumentError(f"{what}: {cause_of(error)}") from error
