"""Sums up one input of a layer as a diagonal and a low-rank part. docs/calibration.md has why."""

import itertools
import math
from collections.abc import Callable

import torch

RANK = 64
# An expert keeps this many of its inputs, where a K x K matrix for each would not fit.
_EXPERT_ROWS = 1024
# With fewer tokens an expert has no statistics. With the second count, they have half their weight.
_LEAST_TOKENS, _HALF_TRUST = 32, 256
# For each round of the search for U, its products with H. The second would overfit an expert's few
# tokens, and gains nothing where tokens are not weighted.
_ITERATIONS = 4, 2
# The daemon adds this share to each entry of the diagonal.
_DAMPING = 0.1
# The K x K matrix costs most of a forward pass, and a low rank needs no more tokens than this.
_MOST_SAMPLED = 65536

_Times = Callable[[torch.Tensor], torch.Tensor]


def sampling_step(tokens: int, window: int) -> int:
    """It meets every place in a window alike, since a first token's inputs are unusual."""
    least = max(-(-tokens // _MOST_SAMPLED), 1)
    return next(step for step in itertools.count(least) if math.gcd(step, window) == 1)


def _leading(times: _Times, diagonal: torch.Tensor, rank: int, rounds: int) -> torch.Tensor:
    """U, with each row over the root of the diagonal, for the matrix that `times` multiplies by."""
    size, root = len(diagonal), diagonal.sqrt()[:, None]
    inverse = torch.where(root > 0, 1 / root, 0)
    basis = torch.randn(size, min(2 * rank, size), generator=torch.Generator().manual_seed(0))
    basis, unit = basis.to(diagonal.device), torch.zeros_like(root)
    for iterations in _ITERATIONS[:rounds]:
        # Each input is measured against what U does not yet explain of it.
        rest = (1 + _DAMPING - unit.square().sum(1, keepdim=True)).sqrt()
        scale, damping = inverse / rest, _DAMPING * (root > 0) / rest.square()
        for _ in range(iterations):
            basis = torch.linalg.qr(scale * times(scale * basis) + damping * basis).Q
        product = scale * times(scale * basis) + damping * basis
        values, vectors = torch.linalg.eigh(basis.T @ product)
        values, vectors = values[-rank:], basis @ vectors[:, -rank:]
        others = (damping.sum() * (1 + 1 / _DAMPING) - values.sum()) / (size - rank)
        unit = rest * vectors * (values - others.clamp(min=0)).clamp(min=0).sqrt()
        unit /= unit.norm(dim=1, keepdim=True).clamp(min=1)
    return unit


class Moments:
    def __init__(self, like: torch.Tensor, of_an_expert: bool, step: int) -> None:
        """Unless it is an expert's, the low-rank part is found from one token in `step`."""
        size, self._step = like.shape[-1], step
        self.tokens, self._rounds = 0, 1
        # The sum of the tokens' weights.
        self.mass = like.new_zeros((), dtype=torch.float64)
        self.squares = like.new_zeros(size, dtype=torch.float64)
        self.amax = like.new_zeros((), dtype=torch.float32)
        self._rows: list[torch.Tensor] = []
        self._products = None if of_an_expert else like.new_zeros(size, size, dtype=torch.float32)
        # How many tokens are in the rows or the products.
        self._sampled = 0
        # Of the tokens before `resume`: their count, their sums of squares, and their U.
        self._earlier: tuple[int, torch.Tensor, torch.Tensor] | None = None

    def resume(self, summary: dict[str, torch.Tensor]) -> None:
        """Goes on from a summary with `squares` and `mass`, for a layer that is run again."""
        self.tokens, self.amax = int(summary["tokens"]), summary["amax"][0]
        self.squares, self.mass = summary["squares"].clone(), summary["mass"].clone()
        low_rank = summary.get("low_rank", self.amax.new_zeros(len(self.squares), 0)).float()
        self._earlier = (
            self.tokens,
            summary["squares"].float(),
            low_rank * (self.mass * (1 + _HALF_TRUST / self.tokens)).sqrt().float(),
        )

    def add(self, x: torch.Tensor, mass: torch.Tensor | None = None) -> None:
        """`x` has a row for each token. If they have been weighted, `mass` is the weights' sum."""
        self.amax = torch.maximum(self.amax, torch.linalg.vector_norm(x, torch.inf))
        self.mass += len(x) if mass is None else mass
        if mass is not None and self._products is not None:
            self._rounds = len(_ITERATIONS)
        self.squares += torch.linalg.vector_norm(x, dim=0, dtype=torch.float32).double().square()
        if self._products is None:
            if self._sampled < _EXPERT_ROWS:
                self._rows.append(x[: _EXPERT_ROWS - self._sampled].clone())
                self._sampled += len(self._rows[-1])
        else:
            some = x[-self.tokens % self._step :: self._step]
            self._sampled += len(some)
            if x.dtype == torch.float32:
                self._products.addmm_(some.T, some)
            else:
                self._products += torch.mm(some.T, some, out_dtype=torch.float32)
        self.tokens += len(x)

    def _sums(self) -> tuple[_Times, torch.Tensor]:
        """What multiplies by the sum of x xᵀ over the sampled tokens, and that sum's diagonal."""
        if self._products is not None:
            return self._products.matmul, self._products.diagonal()
        rows = torch.cat(self._rows).float()
        return lambda v: rows.T @ (rows @ v), rows.square().sum(0)

    def _with_earlier(self, times: _Times, diagonal: torch.Tensor) -> tuple[_Times, torch.Tensor]:
        if self._earlier is None:
            return times, diagonal
        tokens, squares, low_rank = self._earlier
        weight = (self.tokens - tokens) / max(self._sampled, 1)
        rest = (squares - low_rank.square().sum(1)).clamp(min=0)[:, None]
        return (
            lambda v: weight * times(v) + low_rank @ (low_rank.T @ v) + rest * v,
            weight * diagonal + squares,
        )

    def summary(self, prior: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        """An expert's leans towards `prior`, or else towards inputs that are all alike."""
        found = {"amax": self.amax.reshape(1), "tokens": torch.tensor([self.tokens])}
        if self.tokens < _LEAST_TOKENS or self.mass == 0:
            return found
        own = (self.squares / self.mass).float()
        trust = self.tokens / (self.tokens + _HALF_TRUST)
        found["mean_squares"] = torch.lerp(own.mean() if prior is None else prior, own, trust)
        rank = min(RANK, len(own) // 2, self.tokens // 16)
        unit = _leading(*self._with_earlier(*self._sums()), rank, self._rounds)
        return found | {"low_rank": (unit * (own * trust).sqrt()[:, None]).bfloat16()}
