"""Tiny random models of every architecture that generates text, saved as the Hub has them."""

import json
import zlib

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto as auto

from tools.architectures.settings import OTHER_FORMS
from tools.architectures.shrink import HIDDEN, tiny_configs

# Besides those, the other kinds of model that transformers is known to have trouble with.
OTHERS = {
    "dinov2": "Dinov2Model",
    "modernbert": "ModernBertForMaskedLM",
    "nomic_bert": "NomicBertForMaskedLM",
    "siglip": "SiglipModel",
    "t5": "T5ForConditionalGeneration",
    "wav2vec2": "Wav2Vec2ForCTC",
}
CLASSES = {
    **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **OTHERS,
}

_DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "num_nextn_predict_layers": 1}
_KDA = {"kda_layers": [1, 2], "full_attn_layers": [3], "num_heads": 2, "head_dim": 128}
_KDA |= {"short_conv_kernel_size": 4}
_INTERVAL = {"full_attention_interval": 2}
_QWEN_HYBRID = _INTERVAL | {"mtp_num_hidden_layers": 1}
# Keys that released configs have and engines read, and that transformers does not write.
RELEASED_KEYS = {
    **dict.fromkeys(["deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe"], _DEEPSEEK),
    **dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_moe"], _QWEN_HYBRID),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], _INTERVAL),
    **dict.fromkeys(["qwen4", "qwen4_moe", "minicpmv4_6", "minicpmv4_7"], _INTERVAL),
    **{name: {"conv_dim": HIDDEN, "block_dim": HIDDEN} for name in ("lfm2", "lfm2_vl")},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"moe_layer_freq": 1, "scoring_func": "softmax"},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True, True]},
    "deepseek_v4": {"topk_method": "noaux_tc"},
    "glm5_next": {"mhc": True, "mla_use_nope": True, "index_kpool_compress": True}
    | {"indexer_rope_interleave": True, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe_lite": _DEEPSEEK | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0},
    "hunyuan_v1_dense": {"use_qk_norm": True},
    "hunyuan_v1_moe": {"use_qk_norm": True, "use_mixed_mlp_moe": True, "num_shared_expert": 1}
    | {"moe_intermediate_size": [384, 384]},
    "hy_v3": {"first_k_dense_replace": 1, "route_norm": True, "expert_hidden_dim": 384}
    | {"qk_norm": True},
    "kimi_linear": {"mla_use_nope": True, "first_k_dense_replace": 1, "linear_attn_config": _KDA},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"zero_expert_type": "identity"},
    "mamba2": {"intermediate_size": 2 * HIDDEN, "rms_norm": True},
    **{
        name: {"output_gate_type": "sigmoid"} | _INTERVAL
        for name in ("qwen4_exp", "qwen4_exp_text")
    },
    "nemotron_h": {"mamba_n_groups": 1},
    "sarvam_mla": _DEEPSEEK | {"num_nextn_predict_layers": 0},
    "glm4v_moe": {"use_qk_norm": False},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1, 0], "moe_layer_freq": [0, 1, 1]}
    | {"layernorm_epsilon": 1e-5, "sliding_window_size": 128, "topk_method": "noaux_tc"}
    | {"swa_head_dim": 192, "swa_v_head_dim": 128, "add_swa_attention_sink_bias": True}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "phi": {"partial_rotary_factor": 0.5, "rope_theta": 1e4},
    "qwen3_vl_moe": {"norm_topk_prob": True},
}
# Forms whose sizes are not whole blocks, as those of SmolLM2 and DeepSeek-V2-Lite are not.
ODD_SIZES = {
    "llama": [
        {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 64}
    ],
    "qwen3_moe": [{"mlp_only_layers": [0], "intermediate_size": 448}],
    "deepseek_v2": [{"q_lora_rank": None, "intermediate_size": 448}],
}
RELEASED_TOWER_KEYS = {
    **{name: {"vision_use_head": False} for name in ("llava_onevision", "paligemma")},
    "qwen2_vl": {"in_chans": 3},
    "qwen4_exp": {"deepstack_visual_indexes": []},
}
_ONES = torch.ones(HIDDEN, dtype=torch.bfloat16)


def _matrix(rows, columns):
    return torch.randn(rows, columns).bfloat16() / 50


def _last_layer(tensors, config):
    number = config["num_hidden_layers"] - 1
    found = (name.partition(f"layers.{number}.") for name in tensors if "visual" not in name)
    return {rest: tensors[stem + layer + rest].clone() for stem, layer, rest in found if layer}


def _add_draft_after_the_last_layer(tensors, config):
    draft = _last_layer(tensors, config)
    draft |= {f"{name}.weight": _ONES.clone() for name in ("enorm", "hnorm")}
    draft["shared_head.norm.weight"] = _ONES.clone()
    draft["eh_proj.weight"] = _matrix(HIDDEN, 2 * HIDDEN)
    draft["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    draft["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    return tensors | {
        f"model.layers.{config['num_hidden_layers']}.{k}": v for k, v in draft.items()
    }


def _add_draft_under_mtp(tensors, config):
    draft = {f"layers.0.{name}": one for name, one in _last_layer(tensors, config).items()}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        draft[f"{name}.weight"] = _ONES.clone()
    draft["fc.weight"] = _matrix(HIDDEN, 2 * HIDDEN)
    return tensors | {f"mtp.{name}": tensor for name, tensor in draft.items()}


def _nest_the_tower(tensors, _):
    inner = ("vision_tower.", "vision_tower.vision_model.")
    return {k.replace(*inner): v for k, v in tensors.items() if ".head." not in k}


def _call_the_dense_layer_mlp(tensors, _):
    return {k.replace("layers.0.block_sparse_moe", "layers.0.mlp"): v for k, v in tensors.items()}


def _transpose_the_stacks(tensors, _):
    return {k: v.mT.contiguous() if ".experts." in k else v for k, v in tensors.items()}


def _use_deepseeks_names(tensors, config):
    ratios = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    config["compress_ratios"] = [ratios.get(kind, 0) for kind in config["layer_types"]]
    config["num_hash_layers"] = config["mlp_layer_types"].count("hash_moe")
    for old, new in [
        ("hc_head.hc_", "hc_head_"),
        ("embed_tokens", "embed"),
        ("n.norm", "n.kv_norm"),
    ]:
        tensors = {k.replace(old, new).removeprefix("model."): v for k, v in tensors.items()}
    return tensors


DRAFTS = {
    **dict.fromkeys(
        ["deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe"], _add_draft_after_the_last_layer
    ),
    **dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_moe"], _add_draft_under_mtp),
}
_NESTED_TOWERS = "cohere2_vision gemma3 llava llava_next llava_next_video llava_onevision paligemma"
# How released checkpoints differ from what transformers saves.
RELEASED_TENSORS = DRAFTS | {
    "deepseek_v4": _use_deepseeks_names,
    **dict.fromkeys(_NESTED_TOWERS.split(), _nest_the_tower),
    "kimi_linear": _call_the_dense_layer_mlp,
    "qwen3_vl_moe": _transpose_the_stacks,
}


def save(model_type, config, folder, most_parameters=50_000_000, class_name=None):
    """Matrices differ in size, so that one which is given its neighbour's scale is far off."""
    torch.manual_seed(zlib.crc32(model_type.encode()))
    model_class = getattr(transformers, class_name or CLASSES[model_type])
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in model_class(config).parameters())
    if size > most_parameters:
        raise ValueError(f"it has {size} parameters at its smallest")
    model = model_class._from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.dim() > 1 and parameter.is_floating_point():
            parameter.data.normal_(std=0.01 * 4 ** torch.rand(()).item())
    model.save_pretrained(folder)

    saved = json.loads((folder / "config.json").read_text())
    text = saved.get("text_config", saved)
    text.update(RELEASED_KEYS.get(model_type, {}))
    if model_type in RELEASED_TOWER_KEYS:
        saved["vision_config"].update(RELEASED_TOWER_KEYS[model_type])
    if edit := RELEASED_TENSORS.get(model_type):
        tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
        save_file(edit(tensors, text), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(saved))
    return folder


def save_forms(model_type, folder):
    """Writes folder/TYPE, and folder/TYPE+N for each other form."""
    return [
        save(model_type, config, folder / (f"{model_type}+{form}" if form else model_type))
        for form, config in enumerate(tiny_configs(model_type, ODD_SIZES.get(model_type, [])))
    ]


def type_of(folder):
    return folder.name.partition("+")[0]


def has_odd_sizes(folder):
    model_type, _, form = folder.name.partition("+")
    return int(form or 0) > len(OTHER_FORMS.get(model_type, []))
