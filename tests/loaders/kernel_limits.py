"""Stand-ins for the kernels that prepare weights. They move no data, and have the real limits."""

import importlib
from unittest.mock import MagicMock

import torch


class LimitError(Exception):
    """A kernel would refuse a layer, as it is prepared or when it first runs."""


def require(condition, where):
    if not condition:
        raise LimitError(where)


def marlin_repack(size_k, size_n, num_bits):
    """Marlin's threads work on tiles of 64 by 128, either way up."""
    fits = size_k % 64 == size_n % 64 == 0 and 0 in (size_k % 128, size_n % 128)
    require(fits, "Marlin's tiles")
    return torch.zeros(size_k // 16, size_n * num_bits // 2, dtype=torch.int32)


def _row_order(matrix, multiple):
    require(len(matrix) % multiple == 0, "FlashInfer's shuffle of rows")
    return torch.arange(len(matrix))


def _shuffled_rows(matrix, epilogue_tile_m):
    return _row_order(matrix, 32 if epilogue_tile_m % 128 == 0 else 16)


def _cached_rows(_cache, matrix, epilogue_tile_m, num_elts_per_sf=None, **_):
    return _row_order(matrix, 128) if num_elts_per_sf else _shuffled_rows(matrix, epilogue_tile_m)


def _interleaved(scales):
    padding = 0, -scales.shape[-1] % 4, 0, -scales.shape[-2] % 128
    return torch.nn.functional.pad(scales.view(torch.uint8), padding).flatten()


def _in_blocks(matrix, width):
    require(matrix.shape[1] % width == 0, "FlashInfer's blocks of columns")
    return matrix.unflatten(1, (-1, width)).transpose(0, 1).contiguous()


# As in FlashInfer 0.7.6.
_FLASHINFER = {
    "get_shuffle_matrix_a_row_indices": _shuffled_rows,
    "get_reorder_rows_for_gated_act_gemm_row_indices": lambda matrix: _row_order(matrix, 2),
    "_maybe_get_cached_w3_w1_permute_indices": _cached_rows,
    "get_w2_permute_indices_with_cache": _cached_rows,
    "block_scale_interleave": _interleaved,
    "nvfp4_block_scale_interleave": _interleaved,
    "convert_to_block_layout": _in_blocks,
    "prepare_bf16_fp4_weights": lambda *given, **_: given[:3],
    "trtllm_fused_moe_workspace_size": lambda *_, **__: 0,
}


def stand_in_for_libraries():
    """FlashInfer and `triton_kernels` must be mocked already."""
    for name in (
        "",
        ".utils",
        ".gemm",
        ".fused_moe",
        ".fused_moe.core",
        ".fp4_quantization",
        ".quantization.fp4_quantization",
    ):
        vars(importlib.import_module(f"flashinfer{name}")).update(_FLASHINFER)
    importlib.import_module("cutlass.cute").ceil_div = lambda size, step: -(-size // step)
    tensors = importlib.import_module("triton_kernels.tensor")
    tensors.wrap_torch_tensor = lambda data, **_: MagicMock(storage=MagicMock(data=data))
    tensors.convert_layout = lambda wrapped, *_, **__: wrapped
    layout = importlib.import_module("triton_kernels.tensor_details.layout")
    layout.make_default_matmul_mxfp4_w_layout = lambda *_, **__: (None, {})
    layout.make_default_matmul_mxfp4_w_scale_layout = lambda *_, **__: (None, {})
