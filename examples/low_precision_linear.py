"""A linear layer that trains in FP8, or with the casts of NVFP4 training. See docs/training.md.

    model.mlp.up_proj = LowPrecisionLinear.of(model.mlp.up_proj, FP8)

A step has three products: the output, the input's gradient and the weight's gradient. Each of the
three tensors is in two of them, once along its rows and once along its columns, so each is cast
both ways. Every size, the number of tokens too, must be a multiple of 16.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantd import Quantized, ops


@dataclass(frozen=True)
class Recipe:
    cast_input: Callable[[Tensor], Quantized]
    cast_weight: Callable[[Tensor], Quantized]
    cast_gradient: Callable[[Tensor], Quantized]
    # a @ b.T in the given type, and whether that is the forward product.
    product: Callable[[Quantized, Quantized, torch.dtype, bool], Tensor]


def _fp8_product(a: Quantized, b: Quantized, dtype: torch.dtype, forward: bool) -> Tensor:
    return torch._scaled_mm(
        a.data, b.data.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=forward
    )


def _bf16_product(a: Quantized, b: Quantized, dtype: torch.dtype, _forward: bool) -> Tensor:
    # The Hadamard transform is orthogonal, and cancels between two transposed copies.
    product = ops.dequantize(a, torch.bfloat16) @ ops.dequantize(b, torch.bfloat16).T
    # Compiled by PyTorch 2.11, a Function that ends in a needless `to` gets gradients of zero.
    return product if dtype == product.dtype else product.to(dtype)


_fp8 = partial(ops.quantize, format="fp8-tensor", orientation="both")
_nvfp4 = partial(ops.quantize, format="nvfp4:training", orientation="both", hadamard=True)


def _nvfp4_at_random(gradient: Tensor) -> Quantized:
    # A seed on the device is drawn again by each replay of a CUDA graph.
    return _nvfp4(gradient, stochastic_seed=torch.randint(1 << 62, (1,), device=gradient.device))


FP8 = Recipe(_fp8, _fp8, _fp8, _fp8_product)
# Only Blackwell multiplies FP4, so this restores the casts and multiplies them in BF16.
NVFP4 = Recipe(
    _nvfp4,
    partial(ops.quantize, format="nvfp4-16x16", orientation="both"),
    _nvfp4_at_random,
    _bf16_product,
)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: Recipe) -> Tensor:
        inputs, weights = recipe.cast_input(x), recipe.cast_weight(weight)
        # The backward pass needs only the transposed copies.
        kept = inputs.transposed(), weights.transposed()
        ctx.save_for_backward(*(part for q in kept for part in (q.data, q.scale, q.global_scale)))
        ctx.kinds = [(q.format, q.shape) for q in kept]
        ctx.recipe, ctx.types = recipe, (x.dtype, weight.dtype)
        return recipe.product(inputs, weights, x.dtype, True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        saved, product = ctx.saved_tensors, ctx.recipe.product
        inputs, weights = Quantized(*ctx.kinds[0], *saved[:3]), Quantized(*ctx.kinds[1], *saved[3:])
        gradients = ctx.recipe.cast_gradient(gradient.contiguous())
        of_x = of_weight = None
        if ctx.needs_input_grad[0]:
            of_x = product(gradients, weights, ctx.types[0], False)
        if ctx.needs_input_grad[1]:
            of_weight = product(gradients.transposed(), inputs, ctx.types[1], False)
        return of_x, of_weight, None


class LowPrecisionLinear(nn.Linear):
    """Its parameters are a Linear's, and stay in their own type."""

    recipe: Recipe = FP8

    @classmethod
    def of(cls, linear: nn.Linear, recipe: Recipe = FP8) -> "LowPrecisionLinear":
        """A layer that shares the parameters of `linear`."""
        layer = cls(linear.in_features, linear.out_features, device="meta")
        layer.weight, layer.bias, layer.recipe = linear.weight, linear.bias, recipe
        return layer

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rows = x.reshape(-1, self.in_features).contiguous()
        y: Tensor = _Product.apply(rows, self.weight, self.recipe)  # type: ignore[no-untyped-call]
        y = y.reshape(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias.to(y.dtype)
