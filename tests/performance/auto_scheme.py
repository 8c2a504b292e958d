"""--size beside AutoRound's AutoScheme with its tuning: at one size, and from the same tokens.

python3 -m tests.performance.auto_scheme MODEL --text A --prose B --code C

It needs `pip install auto-round`. AutoRound's size is that of its codes and 16-bit scales, with no
headers, and its time leaves out writing. Both times begin with the process.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers
from auto_round import AutoRound, AutoScheme
from auto_round.schemes import QuantizationScheme

from tests.performance import scoring
from tests.support.programs import quantctl

FUSED = [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]]


def write_records(options, tokenizer, path):
    """Each is one whole window, so that both run all of them and nothing else."""
    ids = tokenizer(Path(options.text).read_text(), return_tensors="pt").input_ids[0]
    # AutoRound strips a record's end, and then drops it if it is short.
    texts = (tokenizer.decode(window).rstrip() for window in ids.split(options.window))
    whole = [text for text in texts if len(tokenizer(text).input_ids) == options.window]
    assert len(whole) >= options.windows, f"the text has only {len(whole)} windows"
    path.write_text("".join(json.dumps({"text": one}) + "\n" for one in whole[: options.windows]))


def auto_round(options, tokenizer, records, out):
    """Its seconds and its bytes. `out` gets the values that its codes stand for."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    sizes = {name: one.nbytes for name, one in model.named_parameters()}
    schemes = [
        QuantizationScheme(bits=bits, group_size=group, sym=True, data_type="int", act_bits=16)
        for bits in (3, 4, 5, 6, 8)
        for group in options.groups
    ]
    # It would reuse an earlier run's scores. It scores on 256 tokens of a record, and chooses
    # blindly if all are shorter.
    os.environ["AR_AUTO_SCHEME_CACHE"] = str(out.with_name("scores"))
    scheme = AutoScheme(
        options.bits,
        schemes,
        FUSED,
        seqlen=min(256, options.window),
        low_gpu_mem_usage=False,
        low_cpu_mem_usage=False,
    )
    data = {"dataset": str(records), "nsamples": options.windows, "seqlen": options.window}
    # Compiled, its tuning raises under PyTorch 2.11.
    tuner = AutoRound(
        model,
        tokenizer,
        scheme=scheme,
        iters=options.steps,
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
        **data,
    )
    model, chosen = tuner.quantize()
    seconds = time.time() - psutil.Process().create_time()
    plain = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    for name, its in chosen.items():
        if its["bits"] < 16:
            weight = plain.get_submodule(name).weight
            with torch.no_grad():
                weight.copy_(model.get_submodule(name).weight)
            sizes[f"{name}.weight"] = weight.numel() * (its["bits"] + 16 / its["group_size"]) / 8
    plain.save_pretrained(out)
    tokenizer.save_pretrained(out)
    return seconds, int(sum(sizes.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    scoring.add_arguments(parser)
    parser.add_argument("--text", required=True, help="to calibrate on")
    parser.add_argument("--bits", type=float, default=5, help="for each weight of a linear layer")
    parser.add_argument("--groups", type=int, nargs="+", default=[32])
    parser.add_argument("--windows", type=int, default=96)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=200, help="of AutoRound's tuning")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as folder:
        records, theirs = Path(folder, "records.jsonl"), Path(folder, "AutoRound")
        write_records(options, tokenizer, records)
        seconds, size = auto_round(options, tokenizer, records, theirs)
        rows = [(theirs, seconds, size)]
        data = "--text", records, "--tokens", options.windows * options.window
        for name, flags in {
            "quantd": [],
            "quantd, ends kept": ["--set=embedding=keep", "--set=head=keep"],
        }.items():
            out, start = Path(folder, name), time.perf_counter()
            quantctl("quantize", options.model, out, "--size", size, "--for=vllm", *data, *flags)
            rows.append((out, time.perf_counter() - start, scoring.bytes_of(out)))

        def row_of(row):
            out, seconds, size = row
            return (
                out.name,
                f"{size / 1e6:.1f} MB",
                f"{seconds:.1f} s",
                scoring.divergences(options, out),
            )

        scoring.print_rows(options, row_of, rows)


if __name__ == "__main__":
    main()
