"""The ids that a model's own tokenizer or processor gives a text or a chat."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from quantd._errors import InvalidArgumentError
from quantd._model.data.records import Chat
from quantd._model.data.templates import spelling_for
from quantd._model.forward import Batch
from quantd._model.request import refusing

_TOKENIZER_FILES = "tokenizer.json tokenizer.model tokenizer_config.json tekken.json spiece.model"
_TOKENIZER_FILES += " vocab.json vocab.txt"
_PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"


def has_tokenizer(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in _TOKENIZER_FILES.split())


def _row(ids: list[int]) -> torch.Tensor:
    return torch.tensor([ids], dtype=torch.long)


@dataclass
class Encoded:
    """One sequence."""

    inputs: Batch
    # How many special tokens it ends with.
    ending: int = 0
    # What it lacks of its record, for a warning.
    losses: list[str] = field(default_factory=list)

    def shorten(self, length: int) -> bool:
        """False if it cannot be cut."""
        ids = self.inputs["input_ids"]
        if self.inputs.keys() != {"input_ids"} or length <= self.ending:
            return False
        ends = ids[:, : length - self.ending], ids[:, ids.shape[1] - self.ending :]
        self.inputs["input_ids"] = torch.cat(ends, 1)
        return True


class Encoder:
    def __init__(self, folder: str, trust: bool, answers_apart: bool) -> None:
        """With `answers_apart`, the model has a decoder that takes an answer by itself."""
        if not has_tokenizer(folder):
            raise InvalidArgumentError(f"{folder} has no tokenizer, which --text needs")
        self._folder, self._trust, self._answers_apart = folder, trust, answers_apart
        with refusing(f"the tokenizer of {folder} cannot be read"):
            for name in ("tokenizer.json", "tokenizer_config.json"):
                path = Path(folder, name)
                if path.exists() and not path.read_bytes().rstrip().endswith(b"}"):
                    raise ValueError(f"{name} is cut off")
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust
            )
        self.has_processor = any(Path(folder, name).exists() for name in _PROCESSOR_FILES)
        self.longest = int(self._tokenizer.model_max_length)

    @functools.cached_property
    def _processor(self) -> Any:
        """None if the model has only a tokenizer."""
        if not self.has_processor:
            return None
        with refusing(f"the processor of {self._folder} cannot be read"):
            auto: Any = transformers.AutoProcessor
            found = auto.from_pretrained(self._folder, trust_remote_code=self._trust)
        return found if isinstance(found, transformers.ProcessorMixin) else None

    @functools.cached_property
    def _applier(self) -> Any:
        """What has the chat template. None if nothing has."""
        if getattr(self._processor, "chat_template", None):
            return self._processor
        # Mistral's tokenizers have theirs in code.
        own = getattr(self._tokenizer, "chat_template", "in code")
        if not own and (path := Path(self._folder, "chat_template.json")).exists():
            with refusing(str(path)):
                own = self._tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        return self._tokenizer if own else None

    def windows(self, text: str, size: int) -> list[Encoded]:
        """The text in sequences of at most `size`, each with the tokenizer's own ends."""
        found = self._tokenizer(text.encode().decode(), return_special_tokens_mask=True)
        ids, added = found["input_ids"], found["special_tokens_mask"]
        if all(added):
            return []
        first, last = added.index(0), len(ids) - added[::-1].index(0)
        before, body, after = ids[:first], ids[first:last], ids[last:]
        # transformers' docs say not to add them to a text that a template has given them.
        if before and body[: len(before)] == before:
            del body[: len(before)]
        if after and body[-len(after) :] == after:
            del body[-len(after) :]
        step = max(size - len(before) - len(after), 1)
        starts = range(0, len(body), step)
        rows = (_row(before + body[at : at + step] + after) for at in starts)
        return [Encoded({"input_ids": row}, len(after)) for row in rows]

    def _with_no_template(self, chat: Chat, size: int) -> list[Encoded]:
        if chat.pair is None:
            raise InvalidArgumentError(
                f"{self._folder} has no chat template, which chats need; give plain text, or name "
                "a field that has some with --column"
            )
        question, answer = chat.pair
        if self._answers_apart and answer and not chat.media():
            options = {"truncation": True, "max_length": size}
            ids = self._tokenizer(question, text_target=answer, **options)
            inputs = {key: _row(ids[key]) for key in ("input_ids", "labels")}
            is_cut = any(one.shape[1] == size for one in inputs.values())
            return [Encoded(inputs, losses=[f"all but its first {size} tokens"] * is_cut)]
        text = "\n\n".join(filter(None, chat.pair))
        if not chat.media():
            return self.windows(text, size)
        images = [transformers.image_utils.load_image(part["image"]) for part in chat.media()]
        return [Encoded(dict(self._processor(images=images, text=text, return_tensors="pt")))]

    def chat(self, chat: Chat, size: int) -> list[Encoded]:
        """All of it in one sequence, however long, if the model has a template."""
        if (media := chat.media()) and self._processor is None:
            raise InvalidArgumentError(
                f"{self._folder} has no processor for the data's {media[0]['type']} parts"
            )
        if self._applier is None:
            return self._with_no_template(chat, size)
        apply = self._applier.apply_chat_template
        if media and self._applier is not self._processor:
            template = self._tokenizer.chat_template
            apply = functools.partial(self._processor.apply_chat_template, chat_template=template)
        chat, lost = spelling_for(chat, lambda c: apply(c.messages, tokenize=False, **c.options))
        options = chat.options | {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        found = apply(chat.messages, **options)
        inputs = dict(found) if media else {"input_ids": found["input_ids"]}
        return [Encoded(inputs, losses=[f"{what}, which the chat template omits" for what in lost])]
