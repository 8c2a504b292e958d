"""KL divergence of a model's checkpoints, with each kind of statistics.

python3 -m tests.performance.accuracy MODEL nvfp4 int4-32 --text A --prose B --code C
"""

import argparse
import tempfile
from pathlib import Path

from tests.performance import scoring
from tests.support.programs import quantctl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    scoring.add_arguments(parser)
    parser.add_argument("formats", nargs="+")
    parser.add_argument("--text", required=True, help="to calibrate on")
    parser.add_argument("--tokens", default=32768, help="to calibrate on")
    parser.add_argument("--work", type=Path, help="keeps the statistics for another run")
    options, flags = parser.parse_known_args()
    text = "--text", options.text
    kinds = {"default": [], "text-no-backward": [*text, "--no-backward"], "text": text}
    with tempfile.TemporaryDirectory() as folder:
        choices = {"none": []}
        for kind, more in kinds.items():
            if not (path := (options.work or Path(folder)) / f"{kind}.safetensors").exists():
                job = "calibrate", options.model, path, "--tokens", options.tokens, *more
                quantctl(*job, timeout=None)
            choices[kind] = ["--statistics", path]

        def row_of(case):
            name, kind = case
            with tempfile.TemporaryDirectory() as work:
                out = Path(work, "out")
                quantctl("quantize", options.model, out, "--format", name, *choices[kind], *flags)
                return name, kind, scoring.divergences(options, out)

        scoring.print_rows(options, row_of, [(f, k) for f in options.formats for k in choices])


if __name__ == "__main__":
    main()
