"""The tokens that a model is run on."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from quantd._errors import InvalidArgumentError
from quantd._model.request import Request

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"
# No token of a real vocabulary has more.
_CHARACTERS_OF_A_TOKEN = 32


def has_tokenizer(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in _TOKENIZER_FILES)


def window_of(config: Any, most: int) -> int:
    return min(getattr(config.get_text_config(), "max_position_embeddings", None) or most, most)


def random_windows(config: Any, count: int, window: int, seed: int) -> list[list[int]]:
    """Ids that are log-uniform, as those of text roughly are."""
    text = config.get_text_config()
    uniform = torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    tokens = (uniform * math.log(text.vocab_size)).exp().long()
    first = getattr(text, "bos_token_id", None)
    if isinstance(first, int) and 0 <= first < text.vocab_size:
        tokens[::window] = first
    return [part.tolist() for part in torch.split(tokens, window)]


def _records(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each record of JSON Lines or of a JSON list, with its place."""
    try:
        whole = json.loads(text)
    except ValueError:
        whole = None
    if isinstance(whole, list | dict):
        for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
            yield f"{name}: record {number}", record
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield f"{name}: line {number}", json.loads(line)
        except ValueError as error:
            raise InvalidArgumentError(f"{name}: line {number} is not JSON: {error}") from None


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Its content may be absent, as in a tool's call, or a list of parts."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(p.get("text", "") if isinstance(p, dict) else str(p) for p in content)
    return message | {"content": content}


def _chat(tokenizer: Any, messages: list[dict[str, Any]], place: str) -> str:
    messages = [_as_text(message) for message in messages]
    if tokenizer.chat_template is None:
        return "\n\n".join(str(message["content"]) for message in messages)
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:
        raise InvalidArgumentError(f"{place}: the chat template refuses it: {error}") from None


def _documents(text: str, name: str, tokenizer: Any) -> Iterator[str]:
    named = name.lower().endswith((".jsonl", ".ndjson", ".json"))
    first = text.lstrip().partition("\n")[0]
    if not named and not (first.startswith("{") and ('"text"' in first or '"messages"' in first)):
        yield text.replace("\r\n", "\n")
        return
    for place, record in _records(text, name):
        messages = record.get("messages") if isinstance(record, dict) else None
        if messages and isinstance(messages, list) and all(isinstance(m, dict) for m in messages):
            yield _chat(tokenizer, messages, place)
        elif isinstance(record, dict) and isinstance(record.get("text"), str):
            yield record["text"]
        else:
            raise InvalidArgumentError(f"{place} has neither `text` nor `messages`")


def text_windows(
    request: Request, folder: str, path: Path, count: int, window: int
) -> list[list[int]]:
    """The text's first tokens. Each window starts as the tokenizer starts a text."""
    if not has_tokenizer(folder):
        raise InvalidArgumentError(f"{folder} has no tokenizer, which --text needs")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=request.trust_remote_code
    )
    start = [one for one in tokenizer("a").input_ids[:1] if one == tokenizer.bos_token_id]
    between = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    text = path.read_bytes().decode(errors="replace")
    if "\0" in text:
        raise InvalidArgumentError(f"{request.text_name} is not text")
    tokens: list[int] = []
    for document in filter(str.strip, _documents(text, request.text_name, tokenizer)):
        part = document[: count * _CHARACTERS_OF_A_TOKEN].encode(errors="replace").decode()
        tokens += between * bool(tokens) + tokenizer(part, add_special_tokens=False).input_ids
        if len(tokens) >= count:
            break
    step = window - len(start)
    whole, rest = divmod(count, window)
    del tokens[whole * step + max(rest - len(start), 0) :]
    windows = [start + tokens[first : first + step] for first in range(0, len(tokens), step)]
    if not windows or len(windows[0]) < 2:
        raise InvalidArgumentError(f"{request.text_name} has too little text")
    return windows


def batches_of(windows: list[list[int]], size: int) -> list[torch.Tensor]:
    """A last window that is short is a batch of its own."""
    full = [window for window in windows if len(window) == len(windows[0])]
    short = [torch.tensor([window]) for window in windows[len(full) :]]
    return [*torch.split(torch.tensor(full), size), *short]
