"""Calls any kind of model on tokens, and reads its predictions."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from quantd._errors import Error, InvalidArgumentError
from quantd._model.layered import LayeredModel
from quantd._model.request import cause_of

# `input_ids`, with a row for each sequence. An encoder-decoder's answer may be in `labels`, and
# whatever else a processor gave stands beside them.
Batch = dict[str, Any]
_TEXT_ALONE = {"input_ids", "labels"}
_CROSS_ATTENTION = re.compile("cross_?attention|encoder_attn|encoder_decoder_attention")


class CannotRun(InvalidArgumentError):
    """The model's own code raises."""


def has_media(batch: Batch) -> bool:
    return not batch.keys() <= _TEXT_ALONE


def tokens_in(batch: Batch) -> int:
    return sum(batch[key].numel() for key in batch.keys() & _TEXT_ALONE)


def longest_sequence(model: LayeredModel, most: int) -> int:
    """No more than `most`, nor than the model has positions for."""
    limits = [most]
    for side in (model.config, model.config.get_text_config()):
        for name in ("max_position_embeddings", "n_positions", "max_seq_len"):
            limits.append(getattr(side, name, 0))
    # RoBERTa's positions start after the padding token's id.
    for name, module in model.model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            limits.append(module.num_embeddings - module.padding_idx - 1)
    return min(limit for limit in limits if isinstance(limit, int) and limit > 0)


def batches_of(model: LayeredModel, sequences: Iterable[Batch], tokens: int) -> list[Batch]:
    """Joins sequences of equal length, up to so many tokens. Nothing is padded.

    Those with media come first, so that the others wait for them while they are in a tower.
    """
    # A classifier that looks for a sequence's last token may take only one at a time.
    if "SequenceClassification" in type(model.model).__name__ and (
        model.config.is_encoder_decoder or model.config.get_text_config().pad_token_id is None
    ):
        tokens = 0
    batches, alike = [], defaultdict(list)
    for one in sequences:
        if has_media(one):
            batches.append(one)
        else:
            alike[tuple((key, ids.shape) for key, ids in one.items())].append(one)
    for some in alike.values():
        size = max(tokens // tokens_in(some[0]), 1)
        for first in range(0, len(some), size):
            rows = some[first : first + size]
            batches.append({key: torch.cat([row[key] for row in rows]) for key in rows[0]})
    return batches


def _decodes(part: Any) -> bool:
    """Whether it has a decoder that needs tokens of its own."""
    takes = "decoder_input_ids" in inspect.signature(part.forward).parameters
    return takes and bool(getattr(part.config, "is_encoder_decoder", False))


def _decoder_ids(part: Any, labels: Tensor) -> Tensor:
    if hasattr(part, "prepare_decoder_input_ids_from_labels"):
        try:
            return torch.as_tensor(part.prepare_decoder_input_ids_from_labels(labels))
        except (AttributeError, TypeError, ValueError):
            pass  # Its config names no token to start with.
    settings = part.config, part.config.get_text_config(decoder=True)
    names = "decoder_start_token_id", "bos_token_id", "pad_token_id"
    starts = [getattr(config, name, None) for name in names for config in settings]
    start = next((one for one in starts if isinstance(one, int)), 0)
    return torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start)


def _text_models_in(model: LayeredModel) -> list[Any]:
    """The largest first. Half of an encoder-decoder is none: it never runs without the other."""
    if model.config.is_encoder_decoder:
        return []
    ranks = {}
    for name, part in model.model.named_modules():
        if name and isinstance(part, PreTrainedModel):
            linear = [key for key, one in model.stored_in(part).items() if one["linear"]]
            is_half = not _decodes(part) and any(map(_CROSS_ATTENTION.search, linear))
            if linear and not is_half and "input_ids" in inspect.signature(part.forward).parameters:
                ranks[part] = len(linear), any("language_model" in key for key in linear)
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


class Output:
    def __init__(self, part: Any, batch: Batch, returned: Any) -> None:
        self._part, self._batch, self._returned = part, batch, returned

    def has_logits(self) -> bool:
        return isinstance(getattr(self._returned, "logits", None), Tensor)

    def states(self) -> Tensor:
        """What a model with no logits gives."""
        states: Tensor = self._returned[0]
        return states

    def logits(self) -> Tensor:
        if not self.has_logits():
            raise InvalidArgumentError(
                f"{type(self._part).__name__} gives no logits, so it has no predictions to compare"
            )
        logits: Tensor = self._returned.logits
        return logits

    def predictions(self) -> tuple[Tensor, Tensor | None]:
        """A row of logits for each prediction, and each one's right token if the text tells it."""
        logits = self.logits()
        if logits.shape[-1] == 1:
            # A score is the logit of a yes against a no.
            logits = torch.nn.functional.pad(logits, (1, 0))
        ids = self._batch["input_ids"][0].to(logits.device)
        if logits.dim() != 3 or not self._part.can_generate():
            return logits.flatten(0, -2), None
        if _decodes(self._part):
            return logits[0], self._batch.get("labels", ids[None])[0].to(logits.device)
        if "MaskedLM" in type(self._part).__name__:
            return logits[0], None
        logits, following = logits[0, -len(ids) : -1], ids[1:]
        # No model is trained to foretell the place of an image.
        image = getattr(self._part.config, "image_token_id", None)
        if has_media(self._batch) and image is not None:
            return logits[following != image], following[following != image]
        return logits, following


class Forward:
    def __init__(self, model: LayeredModel, products: Callable[[], int]) -> None:
        """`products` counts the products with a matrix so far."""
        self._model, self._products = model, products
        # The whole, and then for a wrapper that will not run on text alone, its language model.
        self._parts = [model.model, *_text_models_in(model)]

    def head(self) -> torch.nn.Module | None:
        """The layer that gives the logits, unless it is one that can be quantized."""
        head = self._model.model.get_output_embeddings()
        if not isinstance(head, torch.nn.Linear):
            return None
        return None if any(one["linear"] for one in self._model.stored_in(head).values()) else head

    def _call(self, part: Any, batch: Batch) -> Output:
        inputs = {key: self._placed(value) for key, value in batch.items()}
        labels = inputs.pop("labels", inputs["input_ids"])
        parameters = inspect.signature(part.forward).parameters
        if _decodes(part) and "Classification" not in type(part).__name__:
            inputs["decoder_input_ids"] = _decoder_ids(part, labels)
        if "use_cache" in parameters:
            inputs["use_cache"] = False
        return Output(part, batch, part(**inputs))

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(
            self._model.device, self._model.dtype if value.is_floating_point() else None
        )

    def __call__(self, batch: Batch) -> Output:
        errors, before = [], self._products()
        for part in self._parts[:1] if has_media(batch) else self._parts:
            try:
                return self._call(part, batch)
            except (Error, MemoryError, OSError, torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except Exception as error:
                errors.append(error)
                # Otherwise some tokens would count twice.
                if self._products() != before:
                    break
        raise CannotRun(
            f"transformers cannot run {type(self._model.model).__name__} on "
            f"{'this data' if has_media(batch) else 'text'}: {cause_of(errors[0])}"
        ) from errors[0]
