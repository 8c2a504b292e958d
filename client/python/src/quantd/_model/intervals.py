"""How far a mean over some text may be from the mean over all text like it."""

from collections.abc import Sequence

import torch

# client/checkpoint/job/evaluate.cc has the first too.
_LEAST_SEQUENCES, _RUNS = 4, 16
# Student's t at 97.5%, for 1 to 3 degrees of freedom. The series below does for more.
_FIRST_QUANTILES = 12.706, 4.303, 3.182


def _quantile(freedom: int) -> float:
    if freedom <= len(_FIRST_QUANTILES):
        return _FIRST_QUANTILES[freedom - 1]
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3 + 1.59 / freedom**4


def _margin(groups: Sequence[torch.Tensor], mean: float) -> float:
    """Each group counts as one observation."""
    sizes = torch.tensor([len(one) for one in groups], dtype=torch.float64)
    residuals = torch.stack([one.sum() for one in groups]) - mean * sizes
    variance = residuals.square().sum() * len(groups) / (len(groups) - 1)
    return _quantile(len(groups) - 1) * float(variance.sqrt() / sizes.sum())


def mean_and_margin(sequences: Sequence[torch.Tensor]) -> tuple[float, float | None]:
    """The mean of all the values, and half the width of its 95% interval, if they can give one.

    Neighbouring tokens are alike, so each sequence counts as one observation. Too few cannot tell
    how passages differ. They are cut into runs, and the interval holds for those passages alone.
    """
    groups = [one.double() for one in sequences if len(one)]
    count = sum(map(len, groups))
    mean = sum(float(one.sum()) for one in groups) / count
    if len(groups) < _LEAST_SEQUENCES:
        cuts = [min(-(-len(one) * _RUNS // count), len(one)) for one in groups]
        groups = [run for one, n in zip(groups, cuts, strict=True) for run in one.tensor_split(n)]
    return mean, _margin(groups, mean) if len(groups) > 1 else None
