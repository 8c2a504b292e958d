"""Makes the transformers model that a folder's config describes, with no weights."""

import inspect
import json
from typing import Any

import torch
import transformers

from quantd._errors import InvalidArgumentError
from quantd._model.request import Listing, refusing

# For a config that names no class that transformers has.
_AUTO_CLASSES = (
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModel",
)


def read_config(folder: str, trust: bool) -> Any:
    with refusing(f"{folder}/config.json"):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        if settings["model_type"] not in transformers.CONFIG_MAPPING and not (
            trust and "auto_map" in settings
        ):
            remedy = "; to run the code in its folder, give --trust-remote-code"
            raise InvalidArgumentError(
                f"transformers {transformers.__version__} has no model_type "
                f"{settings['model_type']!r}" + remedy * ("auto_map" in settings)
            )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    for part in _parts_of(config):
        vars(part).pop("quantization_config", None)
    return config


def as_saved(config: Any) -> Any:
    """What transformers would write for it, which may be spelled otherwise than what it read."""
    return json.loads(config.to_json_string(), parse_constant=str)


def _parts_of(config: Any) -> list[Any]:
    inner = (one for one in vars(config).values() if isinstance(one, transformers.PreTrainedConfig))
    return [config, *(part for one in inner for part in _parts_of(one))]


def _to_meta(_: object, __: str, parameter: torch.Tensor | None) -> Any:
    if parameter is None or parameter.is_meta:
        return None
    return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)


def _construct(listing: Listing, config: Any, trust: bool, **options: Any) -> Any:
    name = (config.architectures or [""])[0]
    own_code = getattr(config, "auto_map", {}) if trust else {}
    own_code = {auto: place for auto, place in own_code.items() if auto.startswith("AutoModel")}
    if not own_code and (known := getattr(transformers, name, None)):
        # Embedding models are often saved with no pooler, whose output they do not use.
        if "add_pooling_layer" in inspect.signature(known.__init__).parameters:
            options["add_pooling_layer"] = any("pooler" in one for one in listing["tensors"])
        return known._from_config(config, **options)
    autos = [auto for auto, place in own_code.items() if place.endswith(f".{name}")]
    autos += [auto for auto in _AUTO_CLASSES if auto in own_code]
    autos += [a for a in _AUTO_CLASSES if type(config) in getattr(transformers, a)._model_mapping]
    auto = getattr(transformers, autos[0] if autos else "AutoModel")
    return auto.from_config(config, trust_remote_code=trust, **options)


def build(listing: Listing, config: Any, dtype: torch.dtype, trust: bool) -> Any:
    """Its buffers are real, and its parameters are not. It keeps no cache."""
    for part in _parts_of(config):
        if getattr(part, "use_cache", False):
            part.use_cache = False
    with (
        refusing(f"transformers cannot build {listing['folder']}"),
        torch.nn.modules.module.register_module_parameter_registration_hook(_to_meta),
    ):
        model = _construct(listing, config, trust, dtype=dtype, experts_implementation="eager")
    return model.eval()
