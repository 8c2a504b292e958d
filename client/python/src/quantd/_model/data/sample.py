"""Draws the sequences that a model is run on: from all over a data set, or at random."""

import itertools
import math
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from quantd._errors import Error, InvalidArgumentError
from quantd._model.data import records
from quantd._model.data.reservoir import Drawn, Rank, Reservoir
from quantd._model.data.tokens import Encoded, Encoder
from quantd._model.forward import Batch, has_media, longest_sequence, tokens_in
from quantd._model.layered import LayeredModel
from quantd._model.request import Request, cause_of, say

if TYPE_CHECKING:
    from quantd._model.data.files import Row

_SEED = 0
# A chat cannot be cut into windows, since only its start has its prefix and its tools.
_WINDOWS_OF_A_CHAT = 4
# Where only some of a long text is calibrated on, many short windows leave less error than a few
# long ones: 7% less KL divergence for SmolLM2-135M at 8,192 tokens.
_SHORT_WINDOW = 512
# Windows of any size are drawn in an order of runs of so many tokens.
_RUN = 1024
# Real sets have a few records that no template takes.
_MOST_UNUSABLE, _MORE_THAN_CHANCE, _MOST_FAILURES = 0.1, 5, 10000


@dataclass
class Sample:
    sequences: list[Batch]
    window: int
    name: str
    facts: dict[str, Any] = field(default_factory=dict)
    # Whether the set has no more.
    is_all: bool = False
    # How many of the first sequences are text, where random ids follow.
    of_text: int | None = None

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
    for row, (place, token) in itertools.product(rows if count else (), ends.items()):
        if isinstance(token, int) and 0 <= token < size:
            row[place] = token
    return Sample([{"input_ids": row[None]} for row in rows], window, "random ids", {"seed": seed})


class _Reader:
    def __init__(self, request: Request, model: LayeredModel, count: int, window: int) -> None:
        self._named = request.column
        self._encoder = Encoder(
            model.listing["folder"], request.trust_remote_code, model.config.is_encoder_decoder
        )
        self._longest = longest_sequence(model, self._encoder.longest)
        self.window = min(window, self._longest, count)
        self._longest_chat = min(_WINDOWS_OF_A_CHAT * window, self._longest)
        self.columns: dict[str, None] = {}
        self.records = 0

    def units(self, rows: Iterator["Row"]) -> Iterator[tuple["Row", str, str | None]]:
        """Each chat, and each passage of a text, with its column."""
        from quantd._model.data.files import passages

        named, sees_images = self._named, self._encoder.has_processor
        for row in rows:
            if isinstance(row.fields, str):
                if named:
                    raise InvalidArgumentError(f"{row.where()} is plain text, with no --column")
                row.fields = {"text": row.fields}
            if (column := records.column_of(row.fields, named, row.where())) is None:
                continue
            self.records += 1
            self.columns[column] = None
            if records.is_plain_text(row.fields, column, bool(named), sees_images):
                yield from ((row, column, one) for one in passages(iter([row.fields[column]])))
            else:
                yield row, column, None

    def in_short_windows(self, text: str) -> list[Encoded]:
        return self._encoder.windows(text, min(self.window, _SHORT_WINDOW))

    def encode(self, row: "Row", column: str, text: str | None) -> list[Encoded]:
        if text is not None:
            return self._encoder.windows(text, self.window)
        chat = records.chat_of(row.decode(row.fields), column, bool(self._named), row.file)
        sequences = self._encoder.chat(chat, self.window)
        for one in sequences:
            length = one.inputs["input_ids"].shape[1]
            if length > self._longest_chat and one.shorten(self._longest_chat):
                one.losses.append(f"all but its first {self._longest_chat} tokens")
            elif length > self._longest:
                raise ValueError(f"it has {length} tokens, and the model takes {self._longest}")
        return [one for one in sequences if tokens_in(one.inputs)]


def _in_turn(sequences: list[Encoded], number: int) -> list[tuple[int, Encoded]]:
    """The windows of the record of that number, each with its place, in the order to draw them."""
    size = tokens_in(sequences[0].inputs) if sequences else 0
    runs = [(2 * place + 1) * size // (2 * _RUN) for place in range(len(sequences))]
    draws = {run: random.Random(f"{number} {run}").random() for run in runs}
    return sorted(enumerate(sequences), key=lambda one: draws[runs[one[0]]])


def _account(chosen: list[Drawn], unusable: list[str], is_all: bool) -> None:
    """Says what the sample lacks, or refuses the set if many of its records cannot be used."""
    drawn = len({one.place[0] for one in chosen}) + len(unusable)
    share = f"{len(unusable)} of the {drawn} records that were drawn"
    # A few in a small sample may be chance.
    if len(unusable) > _MOST_UNUSABLE * drawn and (is_all or len(unusable) >= _MORE_THAN_CHANCE):
        raise InvalidArgumentError(f"{unusable[0]} ({share} cannot be used)")
    if unusable:
        say(warning=f"left out {share}, such as {unusable[0]}")
    if lossy := [one for one in chosen if one.encoded.losses]:
        say(
            warning=f"{len(lossy)} of the {len(chosen)} sequences lack a part of their record: "
            f"{lossy[0].where} is run without {lossy[0].encoded.losses[0]}"
        )


def check_ids(model: LayeredModel, sequences: list[Batch]) -> None:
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
    request: Request, model: LayeredModel, count: int, window: int, held_out: bool = False
) -> Sample:
    """Reads the set once, and tokenizes only what may be kept.

    A sample that is `held_out` has the records and the windows that the other would take last.
    """
    # Importing `datasets` takes seconds.
    from quantd._model.data.sources import open_source

    reader = _Reader(request, model, count, window)
    source = open_source(request, ["test", "validation", "train"] if held_out else ["train"])
    if others := source.passed_over:
        say(warning=f"{len(others)} files of {request.text} are not read, such as {others[0]}")
    reservoir, draws, way = Reservoir(count), random.Random(_SEED), -1 if held_out else 1
    # For a set that is small enough to be run whole.
    whole = Reservoir(count)
    unusable: list[tuple[Rank, str]] = []
    for number, (row, column, text) in enumerate(reader.units(source.rows)):
        if not reservoir.wants((0, draw := way * draws.random())):
            whole.is_all = False
            continue
        try:
            sequences = reader.encode(row, column, text)
        except (Error, ImportError, MemoryError):
            raise
        except Exception as error:
            unusable.append(((0, draw), f"{row.where()}: {cause_of(error)}"))
            if len(unusable) > _MOST_FAILURES:
                unusable = [one for one in unusable if reservoir.wants(one[0])]
            if len(unusable) > _MOST_FAILURES:
                break
            continue
        for place, encoded in enumerate(sequences if whole.is_all else []):
            whole.add(Drawn((0, 0), (number, place), row.where(), encoded))
        if text is not None and len(sequences) > 1 and not held_out:
            sequences = reader.in_short_windows(text)
        for turn, (place, encoded) in enumerate(_in_turn(sequences, number)[::way]):
            if reservoir.wants((-turn, draw)):
                reservoir.add(Drawn((-turn, draw), (number, place), row.where(), encoded))
    reservoir = whole if whole.is_all else reservoir
    causes = [cause for rank, cause in unusable if reservoir.is_all or reservoir.wants(rank)]
    if len(causes) > _MOST_FAILURES:
        raise InvalidArgumentError(f"{causes[0]} (nor can {_MOST_FAILURES} more be used)")
    drawn = reservoir.finish()
    _account(drawn, causes, reservoir.is_all)
    chosen = [one.encoded.inputs for one in drawn]
    if sum(map(tokens_in, chosen)) < 2:
        raise InvalidArgumentError(f"{request.text} has too little text")
    check_ids(model, chosen)
    facts = source.facts | {"columns": list(reader.columns), "records": reader.records}
    facts |= {"seed": _SEED, "with_images": sum(map(has_media, chosen))}
    is_local = os.path.exists(request.text)
    name = os.path.basename(os.path.abspath(request.text)) if is_local else request.text
    return Sample(chosen, reader.window, name, facts, reservoir.is_all)
