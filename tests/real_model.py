"""Quantizes a real model, loads each output in transformers, and prints its perplexity.

./bazelw run //tests:real_model -- HuggingFaceTB/SmolLM2-135M-Instruct nvfp4 fp8-block
"""

import argparse
import re
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.loader import load_quantized, worst_difference
from tests.support.programs import ROOT, quantctl


@torch.no_grad()
def predict(model, tokens):
    return model(tokens).logits[0, :-1].float().log_softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id, or an absolute path")
    parser.add_argument("formats", nargs="+", help="or the absolute path of another tool's output")
    arguments = parser.parse_args()
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids
    tokens = tokens[:, :1024]

    def perplexity(predicted):
        return torch.nn.functional.nll_loss(predicted, tokens[0, 1:]).exp()

    original = predict(AutoModelForCausalLM.from_pretrained(arguments.model), tokens)
    print(f"original: perplexity {perplexity(original):.3f}")
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            out, back = Path(folder, "out"), Path(folder, "back")
            if Path(name).is_absolute():
                out = Path(name)
            else:
                quantctl("quantize", arguments.model, out, "--format", name)
            quantctl("dequantize", out, back, "--dtype", "f32")
            error = re.search(
                r"SQNR \S+ dB", quantctl("verify", out, "--against", arguments.model).stdout
            )
            size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
            model = load_quantized(out)
            predicted = predict(model, tokens)
            divergence = (original.exp() * (original - predicted)).sum(-1).mean()
            print(
                f"{name}: {error[0]}, perplexity {perplexity(predicted):.3f}, KL {divergence:.4f}, "
                f"{size / 1e6:.0f} MB, the loader's weights differ from ours "
                f"by at most {worst_difference(model, back):.4f} of their size"
            )


if __name__ == "__main__":
    main()
