"""The forecast and the true KL divergence of --size, beside one scheme throughout.

python3 -m tests.performance.size MODEL 4.5bits 130MB int4-32 --prose B --code C --for vllm

A scheme's row is followed by that of --size at its bytes. Other flags go to `quantize`.
"""

import argparse
import tempfile
from pathlib import Path

from tests.performance import scoring
from tests.support.programs import quantctl, quantctl_json


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    scoring.add_arguments(parser)
    parser.add_argument("cases", nargs="+", help="sizes and schemes")
    parser.add_argument("--text", help="to calibrate on")
    parser.add_argument("--tokens", default=32768, help="to calibrate on")
    parser.add_argument("--errors", type=Path, help="keeps the table for another run")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        errors = options.errors or Path(folder, "errors.safetensors")
        text = ["--text", options.text] if options.text else []
        text += [] if errors.exists() else ["--tokens", options.tokens]
        first = Path(folder, "none"), "--size=12bits", "--errors", errors, "--dry-run", *text
        quantctl("quantize", options.model, *first, *flags, timeout=None)

        def write(case):
            out, kind = Path(folder, case), "--size" if case[0].isdigit() else "--format"
            job = "quantize", options.model, out, kind, case, "--statistics", errors, *flags
            return out, quantctl_json(*job).get("size")

        plain = {case: write(case) for case in options.cases if not case[0].isdigit()}
        cases = []
        for case in options.cases:
            cases += [case, str(scoring.bytes_of(plain[case][0]))] if case in plain else [case]

        def row_of(case):
            out, size = plain.get(case) or write(case)
            forecast = f"{size['forecast_kl']:.4f} at {size['bits']:.2f} bits" if size else ""
            megabytes = f"{scoring.bytes_of(out) / 1e6:.1f} MB"
            return case, megabytes, forecast, scoring.divergences(options, out)

        scoring.print_rows(options, row_of, dict.fromkeys(cases))


if __name__ == "__main__":
    main()
