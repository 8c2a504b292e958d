"""Prints a table of what `check` and `shapes` found in a folder. It fails for a false verdict."""

import json
import sys
from pathlib import Path

from tests.loaders.trial import RECIPES, TARGETS

LOADERS = ["vllm", "sglang", "transformers"]


def rows_of(work, loader):
    files = [work / f"{loader}-check.json", *work.glob(f"{loader}-*-shapes.json")]
    return [row for file in files for rows in json.loads(file.read_text()).values() for row in rows]


def is_untrue(row):
    """Whether it does not load as quantctl said, or loads wrong weights with no flag given."""
    if row.get("verdict") != "loads":
        return row["kind"] == "no flag" and row["effect"] == "wrong"
    return row["effect"] != "loads" or row.get("activations", row["evidence"]) != row["evidence"]


def main(work):
    rows = {loader: rows_of(work, loader) for loader in LOADERS}
    print("| Format | Dialect |", " | ".join(LOADERS), "|\n|" + "---|" * 5)
    # One form stands for each architecture.
    plain = [
        [row for row in of_loader if row["kind"] == "no flag" and "+" not in row["model"]]
        for of_loader in rows.values()
    ]
    print("| BF16 | |", " | ".join(str(len({r["model"] for r in one})) for one in plain), "|")
    for target in TARGETS + RECIPES:
        loads = [
            sum(r["target"] == target and r["effect"] == r.get("verdict") == "loads" for r in p)
            for p in plain
        ]
        print("| `{}` | `{}` |".format(*target.split()), " | ".join(map(str, loads)), "|")
    untrue = [(loader, row) for loader in LOADERS for row in rows[loader] if is_untrue(row)]
    for loader, row in untrue:
        print(loader, *row.values(), file=sys.stderr)
    print(f"\n{len(untrue)} of {sum(map(len, rows.values()))} cases did not load as foretold")
    return bool(untrue)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
