"""A transformers model of which one layer at a time has its weights.

Any other weight is loaded when the model's code uses it, and let go with the layer. So that code
may share its blocks, run them again, or reach into them from outside.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from quantd._errors import InvalidArgumentError
from quantd._model import build, weights
from quantd._model.absent import Absent
from quantd._model.request import Listing, Request


@dataclass
class Matrix:
    """What a model multiplies activations by: a parameter, or a part or a copy of one."""

    # The listing's tensors that fill the parameter, by their names.
    stored: dict[str, Any]
    # Whether the parameter holds a layer's experts, and which of them this is, if only one.
    is_stack: bool
    expert: int | None = None

    @property
    def of_experts(self) -> bool:
        return bool(next(iter(self.stored.values()))["experts"])


@dataclass(eq=False)
class _Weight:
    name: str
    # Each module that has it, and its name there.
    places: list[tuple[torch.nn.Module, str]] = field(default_factory=list)
    stored: dict[str, Any] = field(default_factory=dict)
    absent: Any = None

    @property
    def value(self) -> Any:
        module, leaf = self.places[0]
        return module._parameters[leaf]

    def put(self, value: Any) -> None:
        for module, leaf in self.places:
            module._parameters[leaf] = value

    def is_linear(self) -> bool:
        return any(tensor["linear"] for tensor in self.stored.values())


def device_for(request: Request) -> torch.device:
    return torch.device("cuda" if not request.on_cpu and torch.cuda.is_available() else "cpu")


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield child
        else:
            yield from _layers(child)


class LayeredModel:
    def __init__(
        self, listing: Listing, device: torch.device, dtype: torch.dtype | None, trust: bool
    ) -> None:
        """With no `dtype`, it has the config's."""
        self.listing, self.device = listing, device
        self.config = build.read_config(listing["folder"], trust)
        self.saved_config = build.as_saved(self.config)
        self.dtype: torch.dtype = dtype or self.config.dtype or torch.bfloat16
        self.model = build.build(listing, self.config, self.dtype, trust)
        self.layers = list(dict.fromkeys(_layers(self.model)))
        conversions: list[Any] = get_model_conversion_mapping(self.model)
        self._settings = LoadStateDictConfig(
            device_map={"": device},
            dtype=self.dtype,
            dtype_plan=self.model._get_dtype_plan(self.dtype),
            weight_mapping=conversions,
        )
        stored = self._match_names()
        self._weights = self._find_weights(stored)
        # For each stored tensor, the weights that it fills.
        self._filled: dict[str, list[_Weight]] = defaultdict(list)
        for weight in dict.fromkeys(self._weights.values()):
            for name in weight.stored:
                self._filled[name].append(weight)
            load = functools.partial(self._value_of, weight)
            weight.absent = Absent.like(weight.value, device, load)
            weight.put(weight.absent)
        # Each with the count of changes in place that it had when it was loaded.
        self._loaded: dict[_Weight, int] = {}
        # For the memory of each matrix: where it starts and ends, an expert's size, and the matrix.
        self._matrices: weakref.WeakKeyDictionary[Any, list[tuple[int, int, int, Matrix]]]
        self._matrices = weakref.WeakKeyDictionary()
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        buffers = self.model.named_buffers(remove_duplicate=False)
        self._fill({key: one.dtype for name, one in buffers for key in stored.get(name, {})})

    def _match_names(self) -> dict[str, dict[str, Any]]:
        """For each of the model's own names, the stored tensors that fill it."""
        held, prefix = self.model.state_dict(), self.model.base_model_prefix
        conversions = self._settings.weight_mapping or []
        renamings = [one for one in conversions if isinstance(one, loading.WeightRenaming)]
        converters = [one for one in conversions if isinstance(one, loading.WeightConverter)]
        targets = {key: one.target_patterns for one in converters for key in one.source_patterns}
        stored: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, tensor in self.listing["tensors"].items():
            loaded, pattern = loading.rename_source_key(name, renamings, converters, prefix, held)
            if loaded not in held:
                loaded, pattern = name, None
            # One tensor may be split among several parameters.
            parts = targets[pattern] if pattern else [""]
            for part in parts:
                stored[loaded.replace(parts[0], part)][name] = tensor
        return stored

    def _find_weights(self, stored: dict[str, dict[str, Any]]) -> dict[tuple[Any, str], _Weight]:
        """By each module and name under which the model has one."""
        named = dict(self.model.named_parameters(remove_duplicate=False))
        filled = {id(parameter) for name, parameter in named.items() if name in stored}
        tied = getattr(self.model, "all_tied_weights_keys", {}).items()
        # Either of a tied pair may be the one that is stored. If both are, they stay apart.
        for one, other in [*((source, target) for target, source in tied), *tied]:
            if {one, other} <= named.keys() and id(named[one]) not in filled:
                named[one] = named[other] if id(named[other]) in filled else named[one]
        by_parameter: dict[int, _Weight] = {}
        found = {}
        for name, parameter in named.items():
            holder, _, leaf = name.rpartition(".")
            place = self.model.get_submodule(holder), leaf
            weight = found[place] = by_parameter.setdefault(id(parameter), _Weight(name))
            if name in stored:
                weight.name = name
                weight.stored |= stored[name]
            weight.places.insert(0 if name in stored else len(weight.places), place)
        return found

    def _fill(self, types: dict[str, torch.dtype]) -> None:
        """Loads the stored tensors of these names as transformers would."""
        # A tensor that the model keeps in F32 must not pass through a narrower type.
        wide = self._settings.dtype_plan
        tensors = {}
        for name, dtype in types.items():
            tensor = self.listing["tensors"][name]
            dtype = torch.float32 if wide and tensor["dtype"] == "F32" else dtype
            tensors[name] = weights.read(tensor, self.device, dtype)
        with torch._C.DisableTorchFunction():
            found, _ = loading.convert_and_load_state_dict_in_model(
                self.model, tensors, self._settings
            )
        for name, stored_shape, shape in sorted(found.mismatched_keys):
            raise InvalidArgumentError(
                f"{name} is {list(stored_shape)}, and the config calls for {list(shape)}"
            )

    def _load(self, wanted: Iterable[_Weight]) -> None:
        types = {
            name: weight.absent.dtype
            for weight in wanted
            if weight.value is weight.absent
            for name in weight.stored
        }
        if not types:
            return
        self._fill(types)
        for weight in dict.fromkeys(one for name in types for one in self._filled[name]):
            if weight.value is not weight.absent:
                value = torch.nn.Parameter(weight.value.contiguous(), requires_grad=False)
                weight.put(value)
                self._loaded[weight] = value._version
                if weight.is_linear():
                    self.mark(value, Matrix(weight.stored, value.dim() == 3))

    def _compute(self, weight: _Weight) -> None:
        """Some tables of positions are never stored, since a formula gives them."""
        module: Any = weight.places[0][0]
        if hasattr(module, "create_weight"):
            table = module.create_weight().to(self.device, weight.absent.dtype)
            weight.put(torch.nn.Parameter(table, requires_grad=False))

    def _value_of(self, weight: _Weight) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            self._load([weight])
            if weight.value is weight.absent and not weight.stored:
                self._compute(weight)
        if weight.value is weight.absent:
            raise InvalidArgumentError(f"{self.listing['folder']} has no weight for {weight.name}")
        value: torch.Tensor = weight.value
        return value

    def _weights_in(self, module: torch.nn.Module) -> Iterator[_Weight]:
        places = ((part, leaf) for part in module.modules() for leaf in part._parameters)
        return (self._weights[place] for place in places if place in self._weights)

    def hold(self, layer: torch.nn.Module) -> None:
        """Lets go of the other weights, but for any that the model's own code has changed."""
        wanted = dict.fromkeys(self._weights_in(layer))
        for weight, version in list(self._loaded.items()):
            if weight not in wanted and weight.value._version == version:
                weight.put(weight.absent)
                del self._loaded[weight]
        self._load(wanted)

    def stored_in(self, module: torch.nn.Module) -> dict[str, Any]:
        """The listing's tensors that fill it and its children."""
        return {name: one for w in self._weights_in(module) for name, one in w.stored.items()}

    def mark(self, tensor: torch.Tensor, matrix: Matrix) -> None:
        """From now on, `matrix_of` knows the tensor's memory."""
        start = tensor.data_ptr()
        stacked = matrix.is_stack and matrix.expert is None
        pitch = tensor.nbytes // max(len(tensor), 1) if stacked else 0
        known = self._matrices.setdefault(tensor.untyped_storage(), [])
        known.append((start, start + tensor.nbytes, pitch, matrix))

    def matrix_of(self, view: Any) -> Matrix | None:
        """The one that this is all or a part of."""
        if isinstance(view, Absent):
            view = view.load()
        if not isinstance(view, torch.Tensor) or view.layout != torch.strided:
            return None
        for start, end, pitch, matrix in self._matrices.get(view.untyped_storage(), ()):
            if start <= view.data_ptr() < end:
                if pitch and view.dim() == 2:
                    return Matrix(matrix.stored, True, (view.data_ptr() - start) // pitch)
                return matrix
        return None
