"""With no flag for safety, a job is right, or is refused with the command that works."""

import json
import shlex

import pytest
import torch
import transformers

from tests.support.layers import LAYER, llama, moe
from tests.support.models import decode_nvfp4, read_model, weight, write_model
from tests.support.programs import quantctl, quantctl_json, refusal
from tests.support.tiny import save_model


def command_after(words, text):
    return shlex.split(text.partition(f"{words}: quantctl ")[2].splitlines()[0])


@pytest.mark.parametrize(
    ("model_type", "flags", "works"),
    [
        ("granitemoe", "--recipe=nvfp4-mixed", "vllm,sglang"),
        ("qwen3_moe", "--format=nvfp4", "vllm,sglang"),
        ("qwen3_moe", "--format=mxfp4", "vllm,transformers"),
        ("llama", "--format=fp8-block --dialect=fp8", "vllm,transformers"),
        ("granitemoe", "--recipe=nvfp4-experts --dialect=modelopt", "vllm,sglang"),
    ],
)
def test_wrong_weights_in_silence_are_refused_with_the_for_that_works(
    tmp_path, model_type, flags, works
):
    source = save_model(tmp_path / "in", model_type, head_dim=64)
    errors = quantctl("quantize", source, tmp_path / "out", *flags.split(), code=2).stderr
    assert "wrong answers with no error" in errors and list(tmp_path.iterdir()) == [source]
    command = command_after("this works", errors)
    assert command[command.index("--for") + 1] == works
    quantctl(*command)
    assert "WRONG ANSWERS" in (tmp_path / "out/README.md").read_text()


def test_the_nearest_command_runs_after_a_job_and_replaces_a_bare_card(tmp_path):
    source, card = save_model(tmp_path / "in", "granitemoe"), tmp_path / "out/README.md"
    done = quantctl("quantize", source, card.parent, "--recipe=nvfp4-mixed", "--for=vllm")
    command = command_after("the nearest that works is", done.stdout)
    note = card.read_text()
    card.write_text(note + "My own words")
    assert "holds README.md, which --overwrite would delete" in refusal(*command)
    card.write_text(note)
    quantctl(*command)
    assert not card.exists()


def test_the_nearest_command_keeps_what_the_user_kept(tmp_path):
    kept = ["--set", "model.layers.0=keep", "--set", "model.layers.0.mlp=mxfp8"]
    job = "quantize", save_model(tmp_path / "in"), tmp_path / "out", "--for=sglang", "--dry-run"
    flags = "--format=mxfp8", "--set=attention=mxfp8", *kept, "--kv-cache=fp8"
    errors = quantctl(*job, *flags, code=2).stderr
    command = command_after("the nearest that works is", errors)
    assert "--set model.layers.0=keep --set model.layers.0.mlp=fp8-row" in " ".join(command)
    report = quantctl_json(*command)
    actions = {row["name"]: row["action"] for row in report["tensors"]}
    assert actions["model.layers.0.self_attn.o_proj.weight"] == "keep"
    assert actions["model.layers.0.mlp.up_proj.weight"] == "quantize"
    assert report["kv_cache"] == "fp8"


def test_skip_takes_transformers_names_for_what_is_never_quantized(tmp_path):
    source = llama(tmp_path, more={"vision_tower.fc1.weight": weight(64, 64)})
    job = "quantize", source, tmp_path / "out", "--format=fp8-row", "--dry-run"
    quantctl(*job, "--skip=model.vision_tower", "--skip=model.rotary_emb")
    assert refusal(*job, "--skip=model.vision_towre").endswith("matches no module")
    assert refusal(*job, "--skip=o_proj").endswith("try --skip 're:.*o_proj'")


@pytest.mark.parametrize("more", [[], ["--set=attention=fp8-tensor"]])
def test_an_encoder_is_restored_on_load_only_in_one_format(tmp_path, more):
    tiny = transformers.T5Config(vocab_size=64, d_model=128, d_ff=128, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(tiny).bfloat16().save_pretrained(tmp_path / "in")
    report = quantctl_json("quantize", tmp_path / "in", tmp_path / "out", "--format=fp8-row", *more)
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert config.get("dequantize", False) == (not more)
    assert report["loaders"]["transformers"]["verdict"] == ("fails" if more else "loads")


def test_a_model_that_no_loader_is_known_to_take_can_still_be_written(tmp_path):
    job = "quantize", moe(tmp_path, model_type="novel"), tmp_path / "out", "--format=nvfp4"
    quantctl(*command_after("for no loader", quantctl(*job, code=2).stderr))
    assert read_model(tmp_path / "out")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("lm_head=fp8-row", "lm_head is not a linear layer with a weight of its own"),
        ("model.embed_tokens=fp8-row", "model.embed_tokens: embedding"),
        ("model.norm=fp8-row", "model.norm.weight is not a linear layer"),
        ("experts=fp8-row", "--set experts matches no module"),
        ("attention=int4", "columns are not a multiple of 128"),
    ],
)
def test_a_setting_that_cannot_be_carried_out_is_refused(tmp_path, setting, words):
    source = save_model(tmp_path / "in", hidden_size=192, head_dim=48, tie_word_embeddings=True)
    job = "quantize", source, tmp_path / "out", "--format=nvfp4", "--dry-run"
    assert words in refusal(*job, "--set", setting)
    quantctl(*job, "--skip=lm_head", "--skip=re:.*lm_head", "--set=lm_head=keep")
    assert "--skip lm_haed matches no module" in refusal(*job, "--skip=lm_haed")


@pytest.mark.parametrize(
    ("model_type", "name", "better"),
    [("llama", "int4", "--format int4-32"), ("granitemoe", "nvfp4", "--for vllm,sglang")],
)
def test_the_summary_says_first_that_little_was_quantized(tmp_path, model_type, name, better):
    sizes = {"hidden_size": 192, "head_dim": 48} if model_type == "llama" else {}
    source = save_model(tmp_path / "in", model_type, **sizes)
    first = quantctl("quantize", source, tmp_path / "out", "--format", name).stdout.splitlines()[0]
    assert first.startswith("Only ") and better in first
    assert quantctl(*command_after("This does the job", first)).stdout.startswith("Wrote ")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("W4A16", "int4"),
        ("W8A16", "int8"),
        ("FP8_DYNAMIC", "fp8-row"),
        ("FP8_BLOCK", "fp8-block"),
        ("NVFP4A16", "nvfp4"),
    ],
)
def test_another_tools_name_for_a_scheme_leads_to_ours(theirs, ours):
    assert refusal("quantize", "in", "out", "--format", theirs).endswith(f" that is {ours}")


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_kv_scales_are_carried_over(tmp_path, dialect):
    bias = {f"{LAYER}.self_attn.k_proj.bias": torch.full([256], 1000, dtype=torch.bfloat16)}
    first, second = tmp_path / "first", tmp_path / "second"
    quantctl("quantize", llama(tmp_path, more=bias), first, "--format=fp8-row", "--kv-cache=fp8")

    def scales(folder):
        return [
            one.item()
            for name, one in sorted(read_model(folder).items())
            if name[-8:] in (".k_scale", ".v_scale")
        ]

    # A key is at least its bias, and a rotation can make it larger.
    assert scales(first) == pytest.approx([2**0.5 * 1000 / 448, 1])
    job = "quantize", first, second, "--overwrite"
    assert quantctl_json(*job, "--format=nvfp4", "--dialect", dialect)["kv_cache"] == "fp8"
    assert scales(second) == scales(first)
    quantctl("verify", second, "--for=vllm")
    assert "--kv-cache none" in refusal(*job, "--format=fp8-block", "--dialect=fp8", "--for=vllm")
    quantctl(*job, "--format=nvfp4", "--kv-cache=none")
    assert scales(second) == []


def test_fp8_inputs_get_as_much_room_as_nvfp4s(tmp_path):
    source, ranges = save_model(tmp_path / "in"), []
    for scheme, top in (("fp8-tensor", 448), ("nvfp4-w4a4", 2688)):
        flags = "--format=nvfp4", "--dialect=modelopt", f"--set=mlp={scheme}"
        quantctl("quantize", source, tmp_path / scheme, *flags)
        ranges.append(
            top * read_model(tmp_path / scheme)[f"{LAYER}.mlp.down_proj.input_scale"].item()
        )
    assert ranges[0] == pytest.approx(ranges[1]) and ranges[0] > 256


def test_a_range_follows_the_weights_under_other_names_too(tmp_path):
    block = "encoder.block.0.layer.1"
    tensors = {f"{block}.layer_norm.weight": torch.full([64], 1000.0)}
    tensors[f"{block}.DenseReluDense.wi.weight"] = torch.full([128, 64], 0.001)
    tensors[f"{block}.DenseReluDense.wo.weight"] = torch.ones(64, 128)
    source = write_model(tmp_path / "in", tensors, config={"model_type": "t5"})
    quantctl("quantize", source, tmp_path / "out", "--format=nvfp4-w4a4")
    out = read_model(tmp_path / "out")
    ranges = [
        2688 / out[f"{block}.DenseReluDense.{one}.input_global_scale"].item()
        for one in ("wi", "wo")
    ]
    assert ranges == pytest.approx([8 * 1000, 16384 * 8**2], rel=1e-4)


@pytest.mark.parametrize("scheme", ["nvfp4-w4a4", "fp8-tensor"])
def test_one_is_exact_in_the_input_of_kv_b_proj(tmp_path, scheme):
    attention = f"{LAYER}.self_attn"
    tensors = {f"{attention}.{name}.weight": weight(256, 512) for name in ("kv_b_proj", "o_proj")}
    tensors[f"{attention}.kv_a_layernorm.weight"] = torch.full([512], 300.0)
    source = write_model(tmp_path / "in", tensors, config={"model_type": "deepseek_v3"})
    flags = "--format=nvfp4-w4a4", "--dialect=modelopt", f"--set={attention}.kv_b_proj={scheme}"
    quantctl(
        "quantize",
        source,
        tmp_path / "out",
        *flags,
        "--for=vllm" if "nv" in scheme else "--for=none",
    )
    scale = read_model(tmp_path / "out")[f"{attention}.kv_b_proj.input_scale"].item()
    # NVFP4 gives a block of one the element 6, and this for its scale.
    code = 1 / scale / (6 if scheme == "nvfp4-w4a4" else 1)
    assert torch.tensor(code).to(torch.float8_e4m3fn).item() == pytest.approx(code, rel=1e-6)
    assert 448 / code >= 300 * 512**0.5


@pytest.mark.parametrize("first", [None, "mxfp4"])
def test_no_nvfp4_scale_is_one_that_marlin_takes_for_zero(tmp_path, daemon, first):
    values = weight(64, 256, dtype=torch.float32) * torch.linspace(0, -20, 64).exp2()[:, None]
    source = write_model(tmp_path / "in", {"a.weight": values.bfloat16()})
    if first:
        quantctl("quantize", source, source := tmp_path / first, "--format", first)
    outputs = []
    for name, flags in {"cpu": ["--devices=cpu"], "any": ["--server", daemon.unix]}.items():
        quantctl("quantize", source, tmp_path / name, "--format=nvfp4", *flags)
        out = read_model(tmp_path / name)
        assert out["a.weight_scale"].float().min() == 2**-6
        outputs.append(decode_nvfp4(out, "a"))
    assert torch.equal(*outputs) and (outputs[0] - values)[48:].abs().max() < 2**-15


def test_an_encoder_is_restored_before_generate_calls_it(tmp_path):
    tensors = {"encoder.block.0.layer.0.SelfAttention.q.weight": weight(128, 128)}
    source = write_model(
        tmp_path / "in", tensors, config={"model_type": "t5", "is_encoder_decoder": True}
    )
    quantctl("quantize", source, tmp_path / "out", "--format=fp8-row", "--for=transformers")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["quantization_config"].pop("dequantize") is True
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    assert (
        "generate() raises"
        in quantctl("verify", tmp_path / "out", "--for=transformers", code=2).stdout
    )
