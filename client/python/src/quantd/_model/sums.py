"""The moments of a model's inputs: the running layer's in memory, and the others' in files."""

from collections import defaultdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from quantd._errors import InvalidArgumentError
from quantd._model import scratch
from quantd._model.moments import Moments


class Sums:
    def __init__(self, stem: Path, step: int) -> None:
        """The names of its files begin with `stem`."""
        self._stem, self._step = stem, step
        self._moments: dict[str, Moments] = {}
        self.of_experts: set[str] = set()
        self._files: dict[str, Path] = {}
        self._written = 0

    def add(self, key: str, x: Tensor, of_an_expert: bool, mass: Tensor | None = None) -> None:
        if x.numel() == 0:
            return
        if key not in self._moments:
            self._moments[key] = Moments(x, of_an_expert, self._step)
            if key in self._files:
                self._moments[key].resume(self._earlier(key, x.device))
        if of_an_expert:
            self.of_experts.add(key)
        self._moments[key].add(x.reshape(-1, x.shape[-1]), mass)

    def _earlier(self, key: str, device: torch.device) -> dict[str, Tensor]:
        with safe_open(self._files[key], "pt") as file:
            names = (name for name in file.keys() if name.startswith(f"{key}/"))  # noqa: SIM118
            return {name.rpartition("/")[2]: file.get_tensor(name).to(device) for name in names}

    def end_layer(self) -> None:
        # A layer's experts draw their inputs from one stream of tokens.
        siblings = defaultdict(list)
        for key in sorted(self.of_experts):
            if key.endswith(".in"):
                siblings[key.rsplit(".", 2)[0]].append(self._moments[key])
        priors = {
            holder: torch.stack([m.squares for m in some]).sum(0) / sum(m.mass for m in some)
            for holder, some in siblings.items()
        }
        found: dict[str, Tensor] = {}
        for key, moments in self._moments.items():
            if not moments.squares.isfinite().all():
                raise InvalidArgumentError(f"the inputs of {key} hold a NaN or an infinity")
            prior = priors.get(key.rsplit(".", 2)[0]) if key.endswith(".in") else None
            summary = moments.summary(None if prior is None else prior.float())
            summary |= {"squares": moments.squares, "mass": moments.mass}
            found |= {f"{key}/{part}": tensor for part, tensor in summary.items()}
        if found:
            self._written += 1
            path = Path(f"{self._stem}{self._written}.safetensors")
            scratch.save(found, path)
            self._files |= dict.fromkeys(self._moments, path)
        self._moments, self.of_experts = {}, set()

    def tensors(self) -> dict[str, Tensor]:
        """As the statistics file has them."""
        found = {}
        for path in dict.fromkeys(self._files.values()):
            for name, tensor in load_file(path).items():
                key, _, part = name.rpartition("/")
                if self._files[key] == path and part not in ("squares", "mass"):
                    found[name] = tensor
        return found
