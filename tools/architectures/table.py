"""The layout of the generated tables: JSON that gives each row a line, so that diffs are short."""

import copy
import json
from pathlib import Path
from typing import Any


def _lines(value: Any, depth: int) -> str:
    """Objects down to `depth`, and lists of objects there, have a member on each line."""
    if isinstance(value, dict) and value and depth > 0:
        rows = [f"{json.dumps(key)}: {_lines(one, depth - 1)}" for key, one in value.items()]
        return "{\n" + ",\n".join(rows) + "\n}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
    return json.dumps(value)


def write_table(path: Path, versions: dict[str, str], by_type: dict[str, Any]) -> None:
    """Model types that are alike share an entry, whose name lists them."""
    alike: dict[str, list[str]] = {}
    for model_type, entry in sorted(by_type.items()):
        alike.setdefault(json.dumps(entry), []).append(model_type)
    entries = {" ".join(types): by_type[types[0]] for types in alike.values()}
    path.write_text(_lines({"version": 1, **versions, "model_types": entries}, 4) + "\n")


def read_table(path: Path) -> dict[str, Any]:
    """Each model type's entry."""
    entries = json.loads(path.read_text())["model_types"]
    return {
        name: copy.deepcopy(entry) for names, entry in entries.items() for name in names.split()
    }
