"""Holds the statistics of the backward pass to those of one through the whole plain model."""

import json
from unittest import mock

from safetensors.torch import load_file

from quantd._model import backward, calibrate, weigh
from tests.calibration import plain

_TOLERANCE = 0.01
# A mean squared gradient under this is rounding noise, as for a query that has only one key.
_NOISE = 1e-12
# These get plain statistics, with a warning.
_FORWARD_ONLY = {"reformer", "xlm"}


def _weighted(request):
    """With the gradient of the sum of the logits' sines, in place of a random one.

    Each token is a run of its own, since the plain model's batches are not quantd's.
    """
    with (
        mock.patch.object(backward, "gradient_of_logits", lambda logits, _: logits.cos()),
        mock.patch.object(weigh, "_RUN", 1),
    ):
        report = calibrate.run(request)
    return load_file(request.statistics) if report["backward_tokens"] else None


def _differs(found, expected):
    return not (found - expected).norm() <= _TOLERANCE * expected.norm()


def faults(request, source, sequences, compared):
    """Adds each module that it could compare to `compared`: the plain linear layers."""
    if (statistics := _weighted(request)) is None:
        if json.loads((source / "config.json").read_text())["model_type"] not in _FORWARD_ONLY:
            yield "it is not run backward"
        return
    seen, predictions = plain.gradients(source, sequences)
    for module, (x, gradient) in seen.items():
        stored = request.model["tensors"].get(f"{module}.weight")
        if not stored or stored["experts"] or not (stored["linear"] or module == "lm_head"):
            continue
        if gradient.square().mean() < _NOISE:
            continue
        compared.append(module)
        rows = statistics.get(f"{module}/row_weights")
        if rows is None or _differs(rows, gradient.square().sum(0) / predictions):
            yield f"{module} has other weights for its rows"
        weights = gradient.square().sum(1)
        if len(x) >= 32 and weights.sum() > 0:
            squares, trust = weights @ x.square() / weights.sum(), len(x) / (len(x) + 256)
            found = statistics.get(f"{module}/mean_squares")
            if found is None or _differs(found, squares.mean().lerp(squares, trust)):
                yield f"{module} has other weighted mean squares"
