"""Draws the sequences that a model is run on: from all over a data set, or at random."""

import heapq
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from quantd._errors import Error, InvalidArgumentError
from quantd._model.data import records
from quantd._model.data.tokens import Encoder
from quantd._model.forward import Batch, has_media, longest_sequence, tokens_in
from quantd._model.layered import LayeredModel
from quantd._model.request import Request, cause_of, say

if TYPE_CHECKING:
    from quantd._model.data.files import Row

_SEED = 0
# A chat cannot be cut into windows, since only its start has its prefix and its tools.
_WINDOWS_OF_A_CHAT = 4
# Real sets have a few records that no template takes.
_MOST_UNUSABLE = 0.1


@dataclass
class Sample:
    sequences: list[Batch]
    window: int
    name: str
    facts: dict[str, Any] = field(default_factory=dict)
    # Whether the set has no more.
    is_all: bool = False

    @property
    def tokens(self) -> int:
        return sum(map(tokens_in, self.sequences))

    def describe(self) -> dict[str, Any]:
        data = self.facts | {"sequences": len(self.sequences)}
        return {"text": self.name, "tokens": self.tokens, "data": data}


def _vocabulary_of(model: LayeredModel) -> int:
    config = model.config.get_text_config(encoder=True if model.config.is_encoder_decoder else None)
    if not isinstance(size := getattr(config, "vocab_size", None), int):
        raise InvalidArgumentError(f"{type(model.model).__name__} takes no text")
    return size


def of_random_ids(model: LayeredModel, count: int, window: int, seed: int) -> Sample:
    """They are log-uniform, as those of text roughly are."""
    window, size = longest_sequence(model, window), _vocabulary_of(model)
    uniform = torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    rows = torch.split((uniform * math.log(size)).exp().long(), window)
    config = model.config.get_text_config()
    ends = {0: getattr(config, "bos_token_id", None)}
    if model.config.is_encoder_decoder:
        ends[-1] = getattr(config, "eos_token_id", None)
    for row, (place, token) in itertools.product(rows, ends.items()):
        if isinstance(token, int) and 0 <= token < size:
            row[place] = token
    return Sample([{"input_ids": row[None]} for row in rows], window, "random ids", {"seed": seed})


@dataclass(order=True)
class _Drawn:
    # The least is the first to be dropped. A long text gives a second window only once every
    # other record has given one.
    rank: tuple[int, float]
    # Its place in the set.
    place: tuple[int, int]
    sequence: Batch = field(compare=False)


class _Reservoir:
    """Keeps the sequences of the highest ranks that together have enough tokens."""

    def __init__(self, count: int) -> None:
        self._count, self._tokens = count, 0
        self._heap: list[_Drawn] = []
        self.is_all = True

    def wants(self, rank: tuple[int, float]) -> bool:
        wanted = self._tokens < self._count or rank > self._heap[0].rank
        self.is_all &= wanted
        return wanted

    def add(self, drawn: _Drawn) -> None:
        heapq.heappush(self._heap, drawn)
        self._tokens += tokens_in(drawn.sequence)
        while self._tokens - tokens_in(self._heap[0].sequence) >= self._count:
            self._tokens -= tokens_in(heapq.heappop(self._heap).sequence)
            self.is_all = False

    def sequences(self) -> list[Batch]:
        """In the set's order. The one that passes the count is cut, or if it cannot be, dropped."""
        if (excess := self._tokens - self._count) > 0:
            self.is_all = False
            last = self._heap[0].sequence
            if last.keys() == {"input_ids"}:
                last["input_ids"] = last["input_ids"][:, :-excess]
            elif len(self._heap) > 1:
                heapq.heappop(self._heap)
            else:
                raise InvalidArgumentError(
                    f"one record has {tokens_in(last)} tokens, and cannot be cut; raise --tokens"
                )
        return [one.sequence for one in sorted(self._heap, key=lambda one: one.place)]


class _Reader:
    def __init__(self, request: Request, model: LayeredModel, count: int, window: int) -> None:
        self._request, self._model = request, model
        self._encoder = Encoder(
            model.listing["folder"], request.trust_remote_code, model.config.is_encoder_decoder
        )
        self._longest = longest_sequence(model, self._encoder.longest)
        self.window = min(window, self._longest, count)
        self._longest_chat = min(_WINDOWS_OF_A_CHAT * window, self._longest)
        self.columns: dict[str, None] = {}
        self.records = self._tried = self._cut = 0
        self._unusable: list[str] = []

    def units(self, rows: Iterator["Row"]) -> Iterator[tuple["Row", str, str | None]]:
        """Each chat, and each passage of a text, with its column."""
        from quantd._model.data.files import passages

        named = self._request.column
        for row in rows:
            if isinstance(row.fields, str):
                row.fields = {"text": row.fields}
            if (column := records.column_of(row.fields, named, row.where())) is None:
                continue
            self.records += 1
            self.columns[column] = None
            if records.is_plain_text(row.fields, column, bool(named)):
                yield from ((row, column, one) for one in passages(iter([row.fields[column]])))
            else:
                yield row, column, None

    def _encode_chat(self, row: "Row", column: str) -> list[Batch]:
        chat = records.chat_of(row.decode(row.fields), column, bool(self._request.column), row.file)
        sequences = self._encoder.chat(chat, self.window)
        for one in sequences:
            length = one["input_ids"].shape[1]
            if has_media(one) and length > self._longest:
                raise ValueError(f"it has {length} tokens, and the model takes {self._longest}")
            if not has_media(one) and length > self._longest_chat:
                one["input_ids"] = one["input_ids"][:, : self._longest_chat].clone()
                self._cut += 1
        return sequences

    def encode(self, row: "Row", column: str, text: str | None) -> list[Batch]:
        self._tried += 1
        try:
            if text is None:
                sequences = self._encode_chat(row, column)
            else:
                sequences = self._encoder.windows(text, self.window)
        except (Error, ImportError, MemoryError):
            raise
        except Exception as error:
            self._unusable.append(f"{row.where()}: {cause_of(error)}")
            if len(self._unusable) > max(_MOST_UNUSABLE * self._tried, 100):
                self.account()
            return []
        return [one for one in sequences if tokens_in(one)]

    def account(self) -> None:
        """Says what was left out, or refuses the set if that is much."""
        share = f"{len(self._unusable)} of the {self._tried} records that were tried"
        if len(self._unusable) > _MOST_UNUSABLE * self._tried:
            raise InvalidArgumentError(f"{self._unusable[0]} ({share} cannot be used)")
        if self._unusable:
            say(warning=f"left out {share}, such as {self._unusable[0]}")
        if self._cut:
            say(
                warning=f"{self._cut} of the {self._tried} records that were tried are cut to "
                f"their first {self._longest_chat} tokens"
            )


def _check_ids(model: LayeredModel, sequences: list[Batch]) -> None:
    tables = (one for one in model.model.modules() if isinstance(one, torch.nn.Embedding))
    size = max((table.num_embeddings for table in tables), default=math.inf)
    # Some models' ids for images lie past their embeddings.
    texts = (one["input_ids"] for one in sequences if not has_media(one))
    if (largest := max((int(ids.max()) for ids in texts), default=0)) >= size:
        raise InvalidArgumentError(
            f"the tokenizer of {model.listing['folder']} gives the id {largest}, and its model has "
            f"only {size} embeddings"
        )


def of_data(
    request: Request, model: LayeredModel, count: int, window: int, splits: Sequence[str]
) -> Sample:
    """Reads the set once, and tokenizes only what may be kept."""
    # Importing `datasets` takes seconds.
    from quantd._model.data.sources import open_source

    reader, source = _Reader(request, model, count, window), open_source(request, splits)
    reservoir, draws = _Reservoir(count), random.Random(_SEED)
    for number, unit in enumerate(reader.units(source.rows)):
        if not reservoir.wants((0, draw := draws.random())):
            continue
        sequences = list(enumerate(reader.encode(*unit)))
        random.Random(number).shuffle(sequences)
        for turn, (place, sequence) in enumerate(sequences):
            if reservoir.wants((-turn, draw)):
                reservoir.add(_Drawn((-turn, draw), (number, place), sequence))
    reader.account()
    chosen = reservoir.sequences()
    if sum(map(tokens_in, chosen)) < 2:
        raise InvalidArgumentError(f"{request.text} has too little text")
    _check_ids(model, chosen)
    facts = source.facts | {"columns": list(reader.columns), "records": reader.records}
    facts |= {"seed": _SEED, "with_images": sum(map(has_media, chosen))}
    return Sample(chosen, reader.window, source.name, facts, reservoir.is_all)
