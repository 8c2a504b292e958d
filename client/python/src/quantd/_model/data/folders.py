"""Tells which of a folder's or an archive's files are data, and the split that each is in.

`datasets` would take only the commonest kind of file, and only `how-to-train.txt` among essays.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from datasets.data_files import FILES_TO_IGNORE, SPLIT_KEYWORDS

from quantd._model.data.files import kind_of

_RECORDS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".tar"}
_NO_DATA = re.compile(
    r"(readme|licen[sc]e|notice)(\.\w+)?|state\.json|thumbs\.db|desktop\.ini"
    r"|.*\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac|safetensors)",
    re.IGNORECASE,
)
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")


def names_in(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in names)


def _may_be_data(name: str) -> bool:
    base = os.path.basename(name)
    hidden = any(part.startswith((".", "__")) for part in name.split("/"))
    return not (hidden or base in FILES_TO_IGNORE or _NO_DATA.fullmatch(base))


def _split_of(name: str) -> str | None:
    if shard := _SHARD.match(name):
        return shard[1]
    # The file's own name comes before its folders'.
    for part in reversed(name.lower().split("/")):
        for split, keywords in SPLIT_KEYWORDS.items():
            if set(re.split(r"[-._ 0-9]", part)) & set(keywords):
                return str(split)
    return None


def splits_of(names: Iterable[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The files of each split, and those that might be data and are in none."""
    names = sorted(filter(_may_be_data, names))
    data = names
    if any(kind_of(name) in _RECORDS for name in names):
        data = [name for name in names if kind_of(name) in {*_RECORDS, ".txt"}]
    splits = defaultdict(list)
    for name in data:
        if split := _split_of(name):
            splits[split].append(name)
    # A split's word in the names of a few files is chance.
    found = dict(splits) if 2 * sum(map(len, splits.values())) > len(data) else {"train": data}
    used = {name for some in found.values() for name in some}
    return found if data else {}, [name for name in names if name not in used]
