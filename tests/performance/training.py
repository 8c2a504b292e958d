"""Trains a small Llama on a text's bytes with the example layer, and draws the losses.

python3 -m tests.performance.training train TEXT {bf16,fp8,nvfp4} LOSSES.json
python3 -m tests.performance.training draw CHART.svg LOSSES.json...
"""

import argparse
import json
from pathlib import Path

import torch

from examples.low_precision_linear import FP8, NVFP4, LowPrecisionLinear

RECIPES = {"bf16": None, "fp8": FP8, "nvfp4": NVFP4}


def model_in(recipe, width, layers):
    """Each recipe starts from the same weights. The embedding and the head stay in BF16."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=width // 64, **sizes))
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if recipe is not None and isinstance(child, torch.nn.Linear):
                setattr(parent, name, LowPrecisionLinear.of(child, recipe))
    return model


def train(options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8)
    passages = text[: len(text) // options.length * options.length].view(-1, options.length)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    batches = passages[order].to(device).split(options.batch)[:-1]
    held_out, batches = batches[:8], batches[8 : 8 + options.steps]
    if len(batches) < options.steps:
        raise SystemExit(f"the text is enough for only {len(batches)} steps")
    model = model_in(RECIPES[options.recipe], options.width, options.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, options.steps, pct_start=0.1, cycle_momentum=False, final_div_factor=1
    )

    def loss_of(batch):
        with torch.autocast(device, torch.bfloat16):
            return model(batch.long(), labels=batch.long(), use_cache=False).loss

    losses = []
    for batch in batches:
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        losses.append(loss.detach())
    with torch.no_grad():
        final = torch.stack([loss_of(batch) for batch in held_out]).mean().item()
    result = {"recipe": options.recipe, "held_out": final, "losses": torch.stack(losses).tolist()}
    options.losses.write_text(json.dumps(result))
    print(f"{options.recipe}: {model.num_parameters():,} parameters, held-out loss {final:.4f}")


def draw(options):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.family": "sans-serif", "font.size": 9})
    figure, (whole, end) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for path in options.losses:
        run = json.loads(path.read_text())
        means = torch.tensor(run["losses"]).unfold(0, 10, 10).mean(1)
        steps, half = range(10, len(run["losses"]) + 1, 10), len(means) // 2
        whole.plot(steps, means, label=run["recipe"].upper())
        end.plot(steps[half:], means[half:])
    whole.set(xlabel="step", ylabel="loss, in nats for each byte", title="Means of 10 steps")
    end.set(xlabel="step", title="The second half")
    whole.legend(frameon=False)
    for axes in (whole, end):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.chart, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    training, drawing = commands.add_parser("train"), commands.add_parser("draw")
    training.set_defaults(run=train), drawing.set_defaults(run=draw)
    training.add_argument("text", type=Path)
    training.add_argument("recipe", choices=RECIPES)
    training.add_argument("losses", type=Path)
    for name, value in {
        "steps": 600,
        "batch": 64,
        "length": 256,
        "width": 512,
        "layers": 4,
    }.items():
        training.add_argument(f"--{name}", type=int, default=value)
    drawing.add_argument("chart")
    drawing.add_argument("losses", type=Path, nargs="+")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
