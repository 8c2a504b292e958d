"""What the benchmarks of accuracy share: their texts, and the KL divergence on each."""

import concurrent.futures

from tests.support.programs import quantctl_json


def add_arguments(parser):
    parser.add_argument("model")
    parser.add_argument("--prose", required=True, help="to score on")
    parser.add_argument("--code", required=True, help="to score on")
    parser.add_argument("--scored", default=8192, help="tokens of each")
    parser.add_argument("--jobs", type=int, default=1, help="checkpoints to score at once")


def divergences(options, checkpoint):
    """As a table's cell: on prose / on code."""
    job = "evaluate", checkpoint, "--against", options.model, "--tokens", options.scored
    found = (quantctl_json(*job, "--text", one) for one in (options.prose, options.code))
    return " / ".join(f"{report['kl_divergence']:.4f}" for report in found)


def print_rows(options, row_of, cases):
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for row in pool.map(row_of, cases):
            print("|", " | ".join(row), "|", flush=True)


def bytes_of(checkpoint):
    return sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
