"""A case for each of quantctl's rules about loaders."""

from tests.loaders.trial import Case

_EXPERT = "model.layers.0.mlp.experts.1"


def _case(format_, dialect="compressed-tensors", **options):
    return Case(f"{format_} {dialect}", promised=False, **options)


# For each loader: a model, a case with --for none, and a part of why it fails. "" if it loads.
SAMPLE = {
    "vllm": [
        ("llama+1", _case("fp8-block", "fp8"), "puts scales on the WRONG rows"),
        ("llama+1", _case("fp8-block"), ""),
        ("llama", _case("nvfp4", "modelopt", ranks=2), ""),
        ("qwen3_moe", _case("fp8-block", "fp8", ranks=2), "each rank's share"),
        ("qwen3_moe", _case("fp8-tensor"), ""),
        ("qwen3_moe+2", _case("fp8-block"), "or a layer fused with it"),
        ("qwen3_moe", _case("nvfp4", skip=(_EXPERT,)), "only a part of"),
        ("mamba2", _case("fp8-tensor", ranks=2), "on several ranks"),
        ("granitemoe", _case("nvfp4"), ""),
        ("aria_text", _case("fp8-row", restored=True), ""),
        ("mixtral", _case("fp8-block", "fp8", skip=("model.layers.0",)), ""),
        ("deepseek_v32", _case("nvfp4"), ""),
        ("qwen3_moe", _case("mixed", ranks=2), ""),
        ("qwen3_moe", _case("mixed", "modelopt"), ""),
        ("llama", _case("int4-32"), ""),
        ("qwen3_moe", _case("widths", ranks=2), ""),
        ("llama", _case("embedding"), ""),
        ("granitemoe", _case("embedding"), "embedding is quantized"),
        ("llama", _case("kv-cache"), ""),
    ],
    "sglang": [
        ("llama", _case("mxfp8"), "on every NVIDIA GPU"),
        ("llama", _case("fp8-block", "fp8"), "WRONG weights"),
        ("phi", _case("fp8-row"), ""),
        ("solar_open", _case("fp8-row"), ""),
        ("llava_next", _case("fp8-row"), ""),
        ("gpt_oss", _case("fp8-row"), "whatever the config says"),
        ("deepseek_v3", _case("nvfp4"), "it raises if"),
        ("deepseek_v3", _case("nvfp4", "modelopt"), "w_kc"),
        ("afmoe", _case("fp8-row"), "WRONG weights"),
        ("qwen3_next", _case("fp8-row"), "to be quantized, and that is kept"),
        ("granitemoe", _case("fp8-row", ranks=2), ""),
        ("qwen3_moe", _case("mixed"), ""),
        ("qwen3_moe", _case("mxfp4"), "as gpt-oss's"),
        ("llama", _case("fp8-row", "modelopt"), "FP8 only by tensor"),
        ("granitemoe", _case("kv-cache"), "with KV scales"),
        ("llama", _case("int5-32"), "4 or 8 bits"),
        ("llama", _case("embedding"), "WRONG weights"),
        ("llama", _case("head"), ""),
    ],
    "transformers": [
        ("llama", _case("nvfp4", "modelopt"), "does not read the modelopt dialect"),
        ("qwen3_moe", _case("nvfp4"), "ignores the global scales"),
        ("qwen3_moe", _case("mxfp4", skip=("model.layers.0",)), "kept in an FP4 checkpoint"),
        ("llama+1", _case("fp8-block", "fp8"), "a part of a block"),
        ("gemma4_text+1", _case("fp8-row"), "RANDOM numbers"),
        ("granitemoe", _case("fp8-row", restored=True), ""),
        ("phimoe", _case("fp8-row"), ""),
        ("modernbert", _case("fp8-row"), ""),
        ("llama", _case("int4"), ""),
        ("qwen3_moe", _case("widths"), ""),
        ("llama", _case("embedding"), "embedding is quantized"),
        ("t5", _case("fp8-row"), ""),
        ("nomic_bert", _case("nvfp4"), "Wqkv"),
    ],
}


def run_sample(trials, _):
    """By each case's place in its list: what quantctl said, and what the loader did."""
    rows = {}
    for trial in trials:
        for index, (model, case, _why) in enumerate(SAMPLE[trial.loader.name]):
            if model == trial.folder.name:
                unasked, promised = trial.run(case), trial.run(case.but(promised=True))
                said = unasked.report["loaders"][trial.loader.name]
                rows[index] = said | {"unasked": unasked.effect, "promised": promised.effect}
                rows[index]["no flag"] = trial.run(case.but(guarded=True)).effect
    return rows
