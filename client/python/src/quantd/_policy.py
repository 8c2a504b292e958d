"""What the client does about each failure, how long it waits, and how large it makes its calls.

client/policy.h says the same, and tests/data/clients.json holds both to it.
"""

import enum
import re
from typing import NamedTuple

from grpc import StatusCode


class Remedy(enum.Enum):
    # The daemon is busy: back off, and send the call again.
    WAIT = "wait"
    # Bytes were spoiled on their way: send the call again, up to MAX_SENDS times in all.
    RESEND = "resend"
    # Another daemon may do better. A Client has only one, so it raises UnavailableError.
    MOVE = "move"
    # No daemon would do better.
    END = "end"


_REMEDIES = {
    code.value[0]: remedy
    for code, remedy in [
        (StatusCode.RESOURCE_EXHAUSTED, Remedy.WAIT),
        (StatusCode.DATA_LOSS, Remedy.RESEND),
        (StatusCode.UNAVAILABLE, Remedy.MOVE),
        (StatusCode.CANCELLED, Remedy.MOVE),
        (StatusCode.UNKNOWN, Remedy.MOVE),
        (StatusCode.INTERNAL, Remedy.MOVE),
    ]
}

# The oldest release of the daemon that a client works with.
OLDEST_DAEMON = "0.2.0"
MAX_SENDS = 3
CONNECT_SECONDS = 5
BUSY_SECONDS = 120
JOB_CALL_SECONDS = 60
JOB_WATCH_SECONDS = 600
PING_INTERVAL_SECONDS = 10
PING_TIMEOUT_SECONDS = 20
SLAB_BYTES = 2 << 20


def is_too_old(version: str) -> bool:
    theirs, oldest = ([*map(int, re.findall(r"\d+", one))] for one in (version, OLDEST_DAEMON))
    return theirs < oldest


def remedy_for(code: int) -> Remedy:
    """For a call, or an item, that has failed with this gRPC status code."""
    return _REMEDIES.get(code, Remedy.END)


class CallSize(NamedTuple):
    slab_bytes: int
    items: int


def call_size(message_bytes: int, queued_bytes: int, items_per_request: int) -> CallSize:
    """The largest call that suits a daemon with these limits."""
    return CallSize(
        min(SLAB_BYTES, message_bytes // 8, queued_bytes // 32),
        min(items_per_request, message_bytes >> 13, queued_bytes >> 14),
    )
