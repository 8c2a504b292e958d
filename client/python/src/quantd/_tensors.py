"""Checks that a tensor is what a kernel will take it for, and gives its address."""

from torch import Tensor, dtype, strided

from quantd._errors import InvalidArgumentError


def _pitch(part: str, tensor: Tensor) -> int:
    sizes, strides = tensor.shape, tensor.stride()
    outer = [(n, step) for n, step in zip(sizes[:-1], strides[:-1], strict=True) if n != 1]
    even = all(outer[i][1] == n * step for i, (n, step) in enumerate(outer[1:]))
    if not outer or not even or outer[-1][1] < sizes[-1] or (sizes[-1] > 1 and strides[-1] != 1):
        raise InvalidArgumentError(
            f"the {part} has strides {strides}; its rows must be contiguous and evenly spaced"
        )
    return outer[-1][1] * tensor.element_size()


def check_storage(part: str, tensor: Tensor) -> None:
    """Sharded training frees the storage of a tensor that it keeps."""
    if tensor.layout is not strided or tensor.is_neg():
        raise InvalidArgumentError(f"the {part} must be a dense tensor that holds its own values")
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    if (
        span
        and (tensor.storage_offset() + span) * tensor.itemsize > tensor.untyped_storage().nbytes()
    ):
        raise InvalidArgumentError(f"the storage of the {part} is smaller than its shape needs")


def buffer_of(part: str, tensor: Tensor) -> tuple[int, int]:
    """Its address, and the bytes from one row to the next, or zero if there is no gap."""
    check_storage(part, tensor)
    return tensor.data_ptr(), 0 if tensor.is_contiguous() else _pitch(part, tensor)


def check_device(part: str, tensor: Tensor, like: Tensor) -> None:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise InvalidArgumentError(
            f"the {part} is a {type(tensor).__name__}, and the input a Tensor"
        )
    if tensor.device != like.device:
        raise InvalidArgumentError(f"the {part} is on {tensor.device}, not on {like.device}")


def operand(
    part: str, tensor: Tensor, like: Tensor, kind: dtype, shape: tuple[int, ...] | None
) -> tuple[int, int]:
    """The buffer of a tensor on the device of `like`. A `shape` of None is that of one number."""
    if tensor.dtype != kind or (tensor.numel() != 1 if shape is None else tensor.shape != shape):
        raise InvalidArgumentError(
            f"the {part} must be {kind} of shape {shape or (1,)}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    check_device(part, tensor, like)
    return buffer_of(part, tensor)
