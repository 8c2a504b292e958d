"""The few CUDA driver calls that name a tensor's memory to another process."""

import ctypes
from dataclasses import dataclass
from functools import cache

_BUFFER_ID, _IPC_CAPABLE, _RANGE_START = 7, 10, 11
_ATTRIBUTES = (ctypes.c_int * 3)(_BUFFER_ID, _IPC_CAPABLE, _RANGE_START)


class NoIpcError(Exception):
    """Says why a tensor cannot go by CUDA IPC."""


@dataclass(frozen=True)
class Allocation:
    """One cudaMalloc. An address can be used again after a free, but an id never is."""

    id: int
    base: int


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise NoIpcError(f"the CUDA driver cannot be loaded ({error})") from None


def allocation_of(address: int) -> Allocation | None:
    """None if the memory has been freed, or is of a kind that has no IPC handle."""
    values = (ctypes.c_uint64 * 3)()
    first = ctypes.addressof(values)
    places = (ctypes.c_void_p * 3)(first, first + 8, first + 16)
    failed = _driver().cuPointerGetAttributes(3, _ATTRIBUTES, places, ctypes.c_uint64(address))
    return None if failed or not values[1] else Allocation(values[0], values[2])


def ipc_handle(allocation: Allocation) -> bytes:
    """The allocation's context must be current on this thread."""
    handle = ctypes.create_string_buffer(64)
    if code := _driver().cuIpcGetMemHandle(handle, ctypes.c_uint64(allocation.base)):
        raise NoIpcError(f"cuIpcGetMemHandle failed with error {code}")
    return handle.raw
