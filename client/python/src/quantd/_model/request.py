"""What quantctl asks of the worker, and how that answers.

client/checkpoint/calibration/worker.cc is its peer.
"""

import json
import sys
from dataclasses import dataclass
from typing import Any

# What client/checkpoint/calibration/listing.cc gives.
Listing = dict[str, Any]


@dataclass
class Request:
    command: str
    model: Listing
    # A folder for the worker's own files.
    work: str
    # Where to read the text, and what the user calls it. The second is empty if there is none.
    text: str
    text_name: str
    # Zero for the default.
    tokens: int
    trust_remote_code: bool
    on_cpu: bool
    # To calibrate.
    statistics: str = ""
    source: str = ""
    identity: Any = None
    # To evaluate.
    original: Any = None


def say(**members: Any) -> None:
    """One of `share`, `warning`, `refusal` and `result`."""
    print(json.dumps(members), file=sys.__stdout__, flush=True)
