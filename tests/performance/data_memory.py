"""The memory and the time that `calibrate` takes on a small set and on a large one, in each form.

python3 -m tests.performance.data_memory [--megabytes 100 1000]
"""

import argparse
import contextlib
import csv
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.programs import QUANTCTL, memory
from tests.support.tiny import save_model, save_tokenizer

_WORDS, _BYTES = 140, 1024


def chats(megabytes):
    """Each has about a kilobyte, and no two are alike."""
    rng = random.Random(0)
    words = [str(rng.randrange(320)) for _ in range(1 << 16)]
    for _ in range(megabytes * 10**6 // _BYTES):
        starts = (rng.randrange(len(words) - _WORDS) for _ in range(4))
        halves = [" ".join(words[start : start + _WORDS // 2]) for start in starts]
        texts = {"user": " ".join(halves[:2]), "assistant": " ".join(halves[2:])}
        yield {"messages": [{"role": role, "content": text} for role, text in texts.items()]}


def write(path, records):
    if path.suffix == ".parquet":
        # After PyTorch, which may need a newer libstdc++ than this would load.
        import pyarrow.parquet

        # In one row group, as pyarrow writes up to a million rows.
        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        pairs = ([turn["content"] for turn in one["messages"]] for one in records)
        if path.suffix == ".json":
            json.dump(list(records), file)
        elif path.suffix == ".csv":
            csv.writer(file).writerows([["instruction", "output"], *pairs])
        elif path.suffix == ".txt":
            file.writelines(" ".join(pair) + " " for pair in pairs)
        else:
            file.writelines(json.dumps(one) + "\n" for one in records)
    return None


def calibrate(model, data):
    """The worker's most resident MiB, and the command's seconds."""
    command = [QUANTCTL, "calibrate", model, model.with_name("s"), "--text", data, "--overwrite"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [*command, "--devices=cpu"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | {"QUANTD_PYTHON": sys.executable},
    ) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while process.poll() is None:
            with contextlib.suppress(OSError):
                peak = max([peak, *(memory(pid, "VmHWM") for pid in children.read_text().split())])
            time.sleep(0.02)
        assert process.returncode == 0, process.stderr.read()
    return peak >> 20, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs=2, default=[100, 1000])
    parser.add_argument(
        "--forms", nargs="+", default=["jsonl", "jsonl.gz", "json", "parquet", "csv", "txt"]
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = save_tokenizer(save_model(Path(folder, "model")))
        for form in options.forms:
            found, path = [], Path(folder, f"data.{form}")
            for megabytes in options.megabytes:
                write(path, chats(megabytes))
                found.append(calibrate(model, path))
                path.unlink()
            cells = [f"{mebibytes} MiB, {seconds:.0f} s" for mebibytes, seconds in found]
            ratio = found[1][0] / found[0][0]
            print(f"| `.{form}` | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
