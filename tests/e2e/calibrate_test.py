"""calibrate and evaluate, against whole forward passes in transformers."""

import json
import os
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import quantd
from quantd._model import backward, calibrate
from quantd._model.moments import Moments, sampling_step
from quantd._model.request import Request
from tests.support.models import read_files, read_model
from tests.support.programs import quantctl, quantctl_json, refusal
from tests.support.tiny import save_model, save_tokenizer
from tests.support.worker import request_of

LAYER = "model.layers.1"
TOKENS = torch.randint(320, (4, 256), generator=torch.Generator().manual_seed(0))
LINES = [" ".join(map(str, row)) for row in TOKENS.tolist()]

pytestmark = pytest.mark.usefixtures("installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


def calibrated(folder, model_type):
    save_tokenizer(save_model(folder / "model", model_type))
    (folder / "text.txt").write_text("\n".join(LINES))
    # In F32, as the passes that it is compared with are.
    options = {"text": folder / "text.txt", "tokens": 1024, "devices": "cpu"}
    quantd.calibrate(folder / "model", folder / "forward.safetensors", no_backward=True, **options)
    report = quantd.calibrate(folder / "model", folder / "statistics.safetensors", **options)
    assert report["tokens"] == 1024
    assert os.stat(report["statistics"]).st_mode == os.stat(folder / "text.txt").st_mode
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("dense"), "llama")


@pytest.fixture(scope="module", params=["qwen3_moe", "granitemoe"])
def moe(request, tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("moe"), request.param)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def predictions(model):
    return model(TOKENS).logits[:, :-1].log_softmax(-1)


def divergence(right, found):
    return (right.exp() * (right - found)).sum(-1).mean().item()


def quantized(folder, out, *flags):
    """The report, and the output's weights in a model."""
    report = quantctl_json("quantize", folder / "model", out, *flags)
    quantctl("dequantize", out, f"{out}-wide", "--dtype=f32")
    return report, load(f"{out}-wide")


def amax(x):
    return x.abs().max().item()


def inputs_of(model, module):
    seen = []
    model.get_submodule(module).register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    model(TOKENS)
    return seen[0].flatten(0, 1)


@pytest.mark.parametrize("module", ["mlp.down_proj", "self_attn.o_proj", "self_attn.q_proj"])
def test_the_statistics_are_those_of_a_whole_pass(dense, module):
    x = inputs_of(load(dense / "model"), f"{LAYER}.{module}")
    found = {
        name.partition("/")[2]: tensor.float()
        for name, tensor in load_file(dense / "forward.safetensors").items()
        if name.startswith(f"{LAYER}.{module}/")
    }
    assert found["tokens"] == 1024 and found["amax"].item() == pytest.approx(amax(x), 1e-3)
    # With 1,024 tokens, a fifth is the mean over all inputs.
    squares = x.square().mean(0)
    expected = 0.8 * squares + 0.2 * squares.mean()
    torch.testing.assert_close(found["mean_squares"], expected, rtol=1e-3, atol=0)
    exact, summary = (
        m.fill_diagonal_(0) for m in (x.T @ x / 1024, found["low_rank"] @ found["low_rank"].T)
    )
    assert (exact - summary).norm() < 0.6 * exact.norm()


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4", "int4-32", "int3-32", "int6-64"])
def test_statistics_lessen_the_divergence(dense, tmp_path, name):
    right, statistics = predictions(load(dense / "model")), dense / "statistics.safetensors"
    _, plain = quantized(dense, tmp_path / "a", "--format", name)
    report, better = quantized(dense, tmp_path / "b", "--format", name, "--statistics", statistics)
    assert sum(row.get("statistics", False) for row in report["tensors"]) == 14
    assert divergence(right, predictions(better)) < 0.7 * divergence(right, predictions(plain))


def test_modules_that_share_an_input_are_each_cast_by_their_own_gradients(dense, tmp_path):
    path, own = dense / "statistics.safetensors", f"{LAYER}.self_attn.k_proj"
    with safe_open(path, "pt") as file:
        fewer = {name: one for name, one in load_file(path).items() if not name.startswith(own)}
        save_file(fewer, tmp_path / "fewer.safetensors", file.metadata())
    for out, statistics in (("a", path), ("b", tmp_path / "fewer.safetensors")):
        flags = "--format=int4-32", "--statistics", statistics
        report = quantctl_json("quantize", dense / "model", tmp_path / out, *flags)
        assert sum(row.get("statistics", False) for row in report["tensors"]) == 14
    a, b = read_model(tmp_path / "a"), read_model(tmp_path / "b")
    assert {name.rpartition(".")[0] for name in a if not a[name].equal(b[name])} == {own}


def test_each_expert_has_statistics_of_its_own_tokens(moe, tmp_path):
    statistics = moe / "statistics.safetensors"
    counts = [
        tensor.item()
        for name, tensor in load_file(statistics).items()
        if name.startswith(LAYER) and name.endswith(".inner/tokens")
    ]
    assert len(counts) == 4 and sum(counts) == 2 * 1024
    flags = "--format=nvfp4", "--set=attention=keep", "--for=vllm"
    _, plain = quantized(moe, tmp_path / "a", *flags)
    report, better = quantized(moe, tmp_path / "b", *flags, "--statistics", statistics)
    assert sum(row.get("statistics", False) for row in report["tensors"]) == 24
    right = predictions(load(moe / "model"))
    expected = divergence(right, predictions(better))
    assert expected < 0.8 * divergence(right, predictions(plain))
    found = quantd.evaluate(tmp_path / "b", moe / "model", text=moe / "text.txt")
    assert found["kl_divergence"] == pytest.approx(expected, 0.02)


def assert_close(*statistics):
    found, expected = map(load_file, statistics)
    assert found.keys() == expected.keys()
    for name in (name for name in found if name.endswith(("/mean_squares", "/row_weights"))):
        assert (found[name] - expected[name]).norm() <= 0.1 * expected[name].norm(), name


@needs_gpu
def test_a_gpus_backward_pass_is_the_cpus_from_the_same_draws(moe, tmp_path, monkeypatch):
    signs, generator = backward._signs, torch.Generator().manual_seed(0)
    monkeypatch.setattr(backward, "_signs", lambda x, _: signs(x.cpu(), generator).to(x.device))
    path, text = tmp_path / "s.safetensors", ("--text", moe / "text.txt", "--tokens=1024")
    request = Request(**request_of("calibrate", moe / "model", path, *text))
    request.work, request.statistics = str(tmp_path), str(path)
    assert calibrate.run(request)["device"] == torch.cuda.get_device_name()
    assert_close(path, moe / "statistics.safetensors")


@needs_gpu
def test_a_gpu_gives_the_cpus_statistics_and_figures_with_any_build(moe, tmp_path):
    text = {"text": moe / "text.txt", "tokens": 1024}
    report = quantd.calibrate(moe / "model", tmp_path / "s.safetensors", no_backward=True, **text)
    assert report["device"] == torch.cuda.get_device_name()
    assert_close(tmp_path / "s.safetensors", moe / "forward.safetensors")
    flags = "--format=nvfp4-w4a4", "--kv-cache=fp8", "--for=vllm"
    quantctl("quantize", moe / "model", tmp_path / "out", *flags)
    on_gpu = quantd.evaluate(tmp_path / "out", moe / "model", **text)
    on_cpu = quantd.evaluate(tmp_path / "out", moe / "model", devices="cpu", **text)
    assert on_gpu["kl_divergence"] == pytest.approx(on_cpu["kl_divergence"], 0.1)


def test_too_few_tokens_change_no_weight_and_the_source_may_be_fp8(tmp_path):
    source = tmp_path / "fp8"
    quantctl("quantize", save_model(tmp_path / "in", "qwen3_moe"), source, "--format=fp8-block")
    quantctl("quantize", source, tmp_path / "a", "--format=int4-32")
    quantctl("quantize", source, tmp_path / "b", "--format=int4-32", "--calibrate", "--tokens=12")
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")


def test_statistics_set_the_input_and_kv_scales_in_parts_too(dense, tmp_path, daemon):
    statistics = dense / "statistics.safetensors"
    flags = ["--format=nvfp4-w4a4", "--kv-cache=fp8", "--max-file-bytes=40KB"]
    flags += ["--statistics", statistics]
    quantctl("quantize", dense / "model", tmp_path / "one", *flags, "--devices=cpu")
    for part in range(2):
        job = "quantize", dense / "model", tmp_path / "parts", f"--shard={part}/2"
        quantctl(*job, *flags, "--server", daemon.tcp)
    assert read_files(tmp_path / "one") == read_files(tmp_path / "parts")
    tensors, model = read_model(tmp_path / "one"), load(dense / "model")
    inputs = inputs_of(model, f"{LAYER}.mlp.down_proj")
    scale = tensors[f"{LAYER}.mlp.down_proj.input_global_scale"].item()
    assert 2688 / scale == pytest.approx(4 * amax(inputs), 1e-3)
    keys = model(TOKENS).past_key_values.layers[1].keys
    assert 448 * tensors[f"{LAYER}.self_attn.k_scale"].item() == pytest.approx(4 * amax(keys), 1e-2)


def test_evaluate_quantizes_the_activations_that_are_declared_and_gates(dense, tmp_path):
    _, model = quantized(dense, tmp_path / "out", "--format=nvfp4-w4a4")
    tensors, right = read_model(tmp_path / "out"), predictions(load(dense / "model"))
    weights_alone = divergence(right, predictions(model))
    for name, module in model.named_modules():
        if (scale := tensors.get(f"{name}.input_global_scale")) is not None:
            module.register_forward_pre_hook(
                lambda _, x, s=scale: quantd.ops.dequantize(
                    quantd.ops.quantize(x[0].contiguous(), "nvfp4:subnormal", global_scale=1 / s)
                )
            )
    expected = divergence(right, predictions(model))
    with pytest.raises(quantd.InvalidArgumentError, match="over --max-kl") as caught:
        quantd.evaluate(tmp_path / "out", dense / "model", text=dense / "text.txt", max_kl=1e-4)
    report = caught.value.report
    assert weights_alone * 1.2 < report["kl_divergence"] == pytest.approx(expected, 0.05)
    loss = -right.gather(2, TOKENS[:, 1:, None]).mean()
    assert report["original_perplexity"] == pytest.approx(loss.exp().item(), 1e-3)


def test_statistics_of_another_model_or_with_a_nan_are_refused(dense, tmp_path):
    statistics, spoilt = dense / "statistics.safetensors", tmp_path / "nan.safetensors"
    flags = tmp_path / "out", "--format=nvfp4", "--statistics"
    line = refusal("quantize", save_model(tmp_path / "other", seed=1), *flags, statistics)
    assert "statistics of another model, model" in line
    tensors = load_file(statistics)
    tensors[f"{LAYER}.mlp.down_proj/low_rank"][3, 3] = torch.nan
    with safe_open(statistics, "pt") as file:
        save_file(tensors, spoilt, file.metadata())
    line = refusal("quantize", dense / "model", *flags, spoilt)
    assert f"{LAYER}.mlp.down_proj: the statistics hold a NaN" in line
    weights = dense / "model/model.safetensors"
    line = refusal("quantize", dense / "model", *flags, weights)
    assert "is not a file that `quantctl calibrate` wrote" in line


def test_texts_and_chats_saved_on_windows_are_read(dense, tmp_path):
    records = [{"text": LINES[0]}, {"messages": [{"role": "user", "content": LINES[1]}]}]
    records += [
        {"messages": [{"role": "user", "content": [{"type": "text", "text": one}]}]}
        for one in LINES[2:]
    ]
    text = "".join(json.dumps(record) + "\r\n\r\n" for record in records)
    (tmp_path / "chats.jsonl").write_bytes(text.encode("utf-16"))
    steps = []
    with pytest.warns(UserWarning, match="has only 1024 of the"):
        quantd.calibrate(
            dense / "model",
            tmp_path / "s.safetensors",
            text=tmp_path / "chats.jsonl",
            devices="cpu",
            progress=lambda done, total: steps.append(done / total),
        )
    found, expected = (load_file(p) for p in (tmp_path / "s.safetensors", *dense.glob("stat*")))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert steps == sorted(steps) and steps[-1] == 1


def test_a_folders_own_code_runs_only_when_told_to(dense, tmp_path):
    source = shutil.copytree(dense / "model", tmp_path / "in")
    (source / "own.py").write_text(
        "import pathlib\nimport transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((source / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config |= {"model_type": "own", "architectures": ["Model"]}
    (source / "config.json").write_text(json.dumps(config))
    job = "calibrate", source, tmp_path / "s.safetensors", "--tokens=64"
    assert "--trust-remote-code" in refusal(*job) and not (tmp_path / "ran").exists()
    quantctl(*job, "--trust-remote-code", env=os.environ | {"HF_HOME": str(tmp_path)})
    assert (tmp_path / "ran").exists() and (tmp_path / "s.safetensors").exists()


@pytest.mark.parametrize("window", [256, 384])
def test_a_long_text_is_sampled_at_every_place_in_a_window_alike(window):
    # As in real models, each window's first token is far larger than the rest.
    x = torch.randn(1000, window, 8, generator=torch.Generator().manual_seed(0))
    x[:, 0, :2] = window**0.5
    x = x.flatten(0, 1)
    step = sampling_step(len(x), window)
    assert 32768 < len(x) / step <= 65536
    moments = Moments(x, False, step)
    for batch in x.split(window):
        moments.add(batch)
    found = moments.summary()
    assert found["tokens"] == len(x) and found["amax"] == amax(x)
    low_rank = found["low_rank"].float()
    # The leading eigenvalue is 1.5, of which what the least four have is left on the diagonal.
    assert (low_rank[0] @ low_rank[1]).item() == pytest.approx(0.63, abs=0.05)
    # Weighted tokens get a second round, which comes nearer to their mean product of 1.
    weighted = Moments(x, False, step)
    weighted.add(x, mass=torch.tensor(len(x)))
    low_rank = weighted.summary()["low_rank"].float()
    assert (low_rank[0] @ low_rank[1]).item() == pytest.approx(0.85, abs=0.05)


@pytest.mark.parametrize("of_an_expert", [False, True])
def test_a_layer_that_runs_again_sums_up_as_if_it_had_run_once(of_an_expert):
    random = torch.Generator().manual_seed(0)
    # Each visit has directions of its own.
    visits = [
        torch.randn(n, 3, generator=random) @ torch.randn(3, 96, generator=random)
        + torch.randn(n, 96, generator=random)
        for n in (20, 600, 300)
    ]
    once, summary = Moments(visits[0], of_an_expert, 1), None
    for x in visits:
        once.add(x)
        again = Moments(x, of_an_expert, 1)
        if summary:
            again.resume(summary)
        again.add(x)
        summary = again.summary() | {"squares": again.squares, "mass": again.mass}
    expected = once.summary()
    for part in ("tokens", "amax", "mean_squares"):
        torch.testing.assert_close(summary[part], expected[part])
    found, right = (
        one["low_rank"].float() @ one["low_rank"].float().T for one in (summary, expected)
    )
    assert (found - right).norm() < 0.1 * right.norm()
