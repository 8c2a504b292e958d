"""Reads the rows of one file of data, a few at a time.

`datasets` opens and unpacks every file, and reads tables. Two of its readers are not used. That of
JSON holds a whole list in memory, and forces one schema on all records, which changes tools and
their calls. That of Parquet holds a row group, which is often the whole file.
"""

import csv
import functools
import io
import itertools
import json
import os
import re
import tempfile
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, BinaryIO, TextIO

import datasets
import ijson
import pyarrow.parquet
from datasets.utils.file_utils import xopen

from quantd._errors import InvalidArgumentError
from quantd._model.data.records import FIELDS
from quantd._model.request import refusing

# A long text is sampled in passages of about so many characters.
PASSAGE = 1 << 16
_ROWS_AT_ONCE = 256
_PACKED = {".gz", ".bz2", ".xz", ".zst", ".zip"}
_JSON = {".json", ".jsonl", ".ndjson"}
_SPREADSHEETS = {".xlsx", ".xls", ".ods"}
_TABLES = {".arrow": "arrow", ".tar": "webdataset"}


@dataclass(slots=True)
class Row:
    # Or a bare text.
    fields: Any
    # For messages, as "chats.jsonl: line" and 7.
    place: str
    number: int
    # The file, beside which its images are.
    file: str = ""
    # Makes the fields whole. That is slow, so it waits until the row is chosen.
    decode: Callable[[Any], Any] = lambda fields: fields

    def where(self) -> str:
        return f"{self.place} {self.number}"


def kind_of(file: str) -> str:
    """The ending of its name, less that of any compression."""
    endings = ["", "", *PurePosixPath(file.partition("::")[0].lower()).suffixes]
    return endings[-2] if endings[-1] in _PACKED else endings[-1]


def passages(pieces: Iterator[str]) -> Iterator[str]:
    """The same text, cut at the ends of lines or else between words."""
    text = ""
    for piece in pieces:
        text, start = text + piece, 0
        while len(text) - start > PASSAGE:
            span = start + PASSAGE // 2, start + PASSAGE
            end = text.rfind("\n", *span) + 1 or max(text.rfind(" ", *span), 0) or span[1]
            yield text[start:end]
            start = end
        text = text[start:]
    yield text


def _without_nulls(value: Any) -> Any:
    """A table gives each record a null for every key that another has."""
    if isinstance(value, list):
        return [_without_nulls(one) for one in value]
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return value


def _decoded(feature: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(feature, datasets.Json):
        return json.loads(value)
    if isinstance(feature, dict):
        held = {key: one for key, one in value.items() if one is not None}
        return {key: _decoded(feature.get(key), one) for key, one in held.items()}
    if isinstance(feature, datasets.List | datasets.LargeList):
        return [_decoded(feature.feature, one) for one in value]
    return _without_nulls(value)


def _rows_of_batches(batches: Any, features: Any, shown: str) -> Iterator[Row]:
    decode = functools.partial(_decoded, features)
    rows = (fields for batch in batches for fields in batch.to_pylist())
    for number, fields in enumerate(rows, 1):
        yield Row(fields, f"{shown}: row", number, decode=decode)


def rows_of_dataset(dataset: Any, shown: str) -> Iterator[Row]:
    """`dataset` is streamed. Its images stay packed until their row is chosen."""
    decode = functools.partial(_decoded, dataset.features)
    for number, fields in enumerate(dataset.decode(False) if dataset.features else dataset, 1):
        yield Row(fields, f"{shown}: row", number, decode=decode)


def _rows_of_parquet(raw: BinaryIO, shown: str) -> Iterator[Row]:
    table = pyarrow.parquet.ParquetFile(raw, buffer_size=4 << 20, pre_buffer=False)
    features = datasets.Features.from_arrow_schema(table.schema_arrow)
    batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    return _rows_of_batches(batches, features, shown)


def _plainly_named(file: str, work: str) -> str:
    """`datasets` takes brackets and stars in a path for a pattern or an address."""
    if "://" in file or not re.search(r"[][*?#]", file):
        return file
    link = os.path.join(tempfile.mkdtemp(dir=work), re.sub(r"[^\w.]", "_", os.path.basename(file)))
    os.symlink(file, link)
    return link


def _load_table(file: str, work: str, **options: Any) -> Any:
    return datasets.load_dataset(
        data_files=file, split="train", streaming=True, cache_dir=work, **options
    )


def _columns_of(text: TextIO, kind: str, shown: str) -> tuple[str, list[str], int]:
    """The separator, the names, and how many lines come before the names.

    pandas would drop cells that have no name, and let a stray quote swallow rows.
    """
    header, before = next(text, ""), 0
    if header.lower().startswith("sep="):
        header, before = next(text, ""), 1
    # With one column there is no separator, and a spreadsheet may leave commas unquoted.
    separator = "\t" if kind == ".tsv" else max("\x1f,;\t", key=header.count)
    csv.field_size_limit(1 << 30)
    rows = csv.reader(itertools.chain([header], text), delimiter=separator, strict=True)
    try:
        names = [name.strip() for name in next(filter(None, rows), [])]
        if any(any(row[len(names) :]) for row in rows):
            raise csv.Error("it has more cells than the header")
    except csv.Error as error:
        raise InvalidArgumentError(f"{shown}: line {rows.line_num + before}: {error}") from None
    # People type a spreadsheet's header in any case.
    names = [name.lower() if name.lower() in FIELDS else name for name in names]
    unique = [n if n and n not in names[:i] else f"column {i + 1}" for i, n in enumerate(names)]
    return separator, unique, before


def _rows_of_csv(text: TextIO, file: str, kind: str, shown: str, work: str) -> Iterator[Row]:
    if os.path.exists(file) and not os.path.isfile(file):
        raise InvalidArgumentError(f"{shown} is a pipe, and a table must be a file")
    separator, names, before = _columns_of(text, kind, shown)
    table = _load_table(
        file,
        work,
        path="csv",
        sep=separator,
        encoding=text.encoding,
        header=before,
        names=names,
        features=datasets.Features(dict.fromkeys(names, datasets.Value("string"))),
        na_filter=False,
        index_col=False,
        chunksize=_ROWS_AT_ONCE,
    )
    batches = table.with_format("arrow").iter(_ROWS_AT_ONCE)
    for row in _rows_of_batches(batches, table.features, shown):
        row.fields = {name: cell.replace("\r\n", "\n") or None for name, cell in row.fields.items()}
        yield row


def _rows_of_json(text: TextIO, start: str, shown: str) -> Iterator[Row]:
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        prefix = "item" if start.startswith("[") else ""
        utf8 = types.SimpleNamespace(read=lambda size: text.read(size).encode())
        values = ijson.items(utf8, prefix, multiple_values=True, use_float=True)
        for number, fields in enumerate(values, 1):
            yield Row(fields, f"{shown}: record", number)
        return
    for number, line in enumerate(text, 1):
        try:
            if line := line.strip("\ufeff \t\n"):
                yield Row(json.loads(line), f"{shown}: line", number)
        except ValueError as error:
            raise InvalidArgumentError(f"{shown}: line {number} is not JSON: {error}") from None


def _rows_of_text(text: TextIO, shown: str) -> Iterator[Row]:
    for number, passage in enumerate(passages(iter(lambda: text.read(PASSAGE), "")), 1):
        if "\0" in passage:
            raise InvalidArgumentError(f"{shown} is not text, or is UTF-16 with no byte order mark")
        yield Row(passage, f"{shown}: passage", number)


def _is_json(start: str, kind: str) -> bool:
    """A pipe has no name to tell by."""
    first = start.partition("\n")[0]
    names_a_field = first.startswith("{") and any(f'"{name}"' in first for name in FIELDS)
    return kind in _JSON or names_a_field or (not kind and bool(re.match(r'\[?\s*{\s*"', start)))


def _rows_of_stream(raw: BinaryIO, file: str, kind: str, shown: str, work: str) -> Iterator[Row]:
    stream = io.BufferedReader(raw, PASSAGE)  # type: ignore[type-var]
    head = stream.peek()
    text = io.TextIOWrapper(stream, json.detect_encoding(head))
    start = head.decode(text.encoding, "ignore").lstrip()
    try:
        if kind in (".csv", ".tsv"):
            yield from _rows_of_csv(text, file, kind, shown, work)
        elif _is_json(start, kind):
            yield from _rows_of_json(text, start, shown)
        else:
            yield from _rows_of_text(text, shown)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InvalidArgumentError(
            f"{shown} is not {error.encoding.upper()} text, near {near!r}; save it as UTF-8, or "
            "if it is compressed or a table, give it a name that says so"
        ) from None


def _rows_of(file: str, shown: str, work: str) -> Iterator[Row]:
    kind = kind_of(file)
    if kind in _SPREADSHEETS:
        raise InvalidArgumentError(f"{shown} is a spreadsheet; save it as CSV")
    if kind in _TABLES:
        yield from rows_of_dataset(_load_table(file, work, path=_TABLES[kind]), shown)
    elif PurePosixPath(file.partition("::")[0].lower()).suffix in _PACKED:
        manager = datasets.StreamingDownloadManager()
        for inner in manager.iter_files(manager.extract(file)):
            if inner == file:
                raise InvalidArgumentError(f"{shown} is not compressed as its name says")
            yield from _rows_of(inner, shown, work)
    else:
        with xopen(file, "rb") as raw:
            if kind == ".parquet":
                yield from _rows_of_parquet(raw, shown)
            else:
                yield from _rows_of_stream(raw, file, kind, shown, work)


def rows_of_file(file: str, shown: str, work: str) -> Iterator[Row]:
    """`file` is a path, or an address as `datasets` spells one."""
    with refusing(shown):
        for row in _rows_of(_plainly_named(file, work), shown, work):
            row.file = file
            yield row
