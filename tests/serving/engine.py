"""Serves a checkpoint in the real vLLM, in this process."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import json
import os
import time

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
os.environ |= {"TRITON_CACHE_AUTOTUNING": "1", "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"}
os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_CACHE_MAXSIZE": str(4 << 30)}

import torch
import vllm

from tests.serving.forks import in_fork

PROMPT = [10 + place * 37 % 400 for place in range(64)]
STEPS, FORCED_TOKEN = 4, 77
# The modules that every engine needs.
_COMMON = [
    "entrypoints.llm",
    "v1.worker.gpu_worker",
    "v1.worker.gpu.model_runner",
    "v1.attention.backends.flash_attn",
    "model_executor.layers.quantization.modelopt",
    "model_executor.models.qwen3_moe",
    "model_executor.models.transformers",
    "model_executor.layers.quantization.compressed_tensors.compressed_tensors",
]


def _import_until_cuda_starts():
    """The modules before the one that started it."""
    for count, name in enumerate(_COMMON):
        importlib.import_module(f"vllm.{name}")
        driver_is_up = (
            ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
        )
        if driver_is_up or in_fork(torch.cuda._is_in_bad_fork)[0]:
            return _COMMON[:count]
    return _COMMON


def preload():
    """Imports once what each fork would. A fork cannot use CUDA if its parent has started that."""
    for name in in_fork(_import_until_cuda_starts)[0]:
        importlib.import_module(f"vllm.{name}")


def _compile_only_what_runs():
    """Humming would take minutes to compile a layer's kernel for every batch size."""
    from humming.ops import gemm

    prepare, launch = gemm.HummingKernel.prepare_kernels, gemm.launch_kernel

    @functools.cache
    def kernels_for(layer, compute, tuning, sizes):
        tuning = gemm.HummingKernel._resolve_configs(layer, compute, tuning)[2]
        if isinstance(tuning, list):
            tuning = [span for span in tuning if any(span[0] < m <= span[1] for m in sizes)]
        return prepare(layer, compute, tuning)

    def prepare_and_launch(configs, **call):
        tokens = len(call["inputs"])
        sizes = 1, tokens, tokens * call["top_k"], call["valid_shape_m"]
        return launch(configs=kernels_for(*configs, sizes), **call)

    gemm._prepare_kernels_op = lambda _inputs, *configs: configs
    gemm.launch_kernel = prepare_and_launch


def _adapt():
    """Saves time, and does without what a lean install lacks. No quantized kernel changes."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
    if (
        importlib.util.find_spec("humming")
        and importlib.metadata.version("humming-kernels") == "0.1.20"
    ):
        _compile_only_what_runs()
    if not importlib.util.find_spec("cutlass"):
        GateLinear.allow_bf16x3_router_gemm = property(lambda _: False, lambda *_: None)
    if torch.__version__ < "2.14":
        torch.accelerator.empty_host_cache = lambda: None


def start(folder, length, enforce_eager=True, **options):
    """Many of these share a GPU. `length` is the most tokens of a prompt."""
    _adapt()
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    # Where FlashInfer is missing, no other takes Gemma 4's heads or the gated delta rule.
    if not importlib.util.find_spec("flashinfer"):
        options["gdn_prefill_backend"] = "triton"
        options["attention_backend"] = "TRITON_ATTN" if model_type.startswith("gemma4") else None
    return vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=enforce_eager,
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
        max_model_len=2 * length,
        max_num_batched_tokens=length,
        max_num_seqs=1,
        max_logprobs=-1,
        enable_prefix_caching=False,
        enable_extensible_kv_cache=False,
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.03,
        **options,
    )


def _generate(engine, tokens, **sampling):
    settings = vllm.SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **sampling)
    return engine.generate({"prompt_token_ids": tokens}, settings, use_tqdm=False)[0]


def predictions(folder, **options):
    """Every token's log-probability, after each token of PROMPT but the last and at STEPS steps."""
    engine = start(folder, len(PROMPT), **options)
    forced = {"max_tokens": STEPS, "allowed_token_ids": [FORCED_TOKEN]}
    answer = _generate(engine, PROMPT, prompt_logprobs=-1, logprobs=-1, **forced)
    places = answer.prompt_logprobs[1:] + list(answer.outputs[0].logprobs)
    return [[one.logprob for _, one in sorted(place.items())] for place in places]


def losses(folder, windows):
    """The negative log-probability of each token of the windows, but their first."""
    engine = start(folder, max(map(len, windows)))
    found = []
    for tokens in windows:
        places = _generate(engine, tokens, prompt_logprobs=0, max_tokens=1).prompt_logprobs
        found += [
            -place[token].logprob for place, token in zip(places[1:], tokens[1:], strict=True)
        ]
    return found


def tokens_a_second(folder, steps=256):
    """Of one request, at the best of three. Without a CUDA graph, this would time only Python."""
    graphs = {"mode": "NONE", "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1]}
    engine, seconds = start(folder, steps, enforce_eager=False, compilation_config=graphs), []
    for _ in range(3):
        begun = time.perf_counter()
        _generate(engine, PROMPT[:1], max_tokens=steps)
        seconds.append(time.perf_counter() - begun)
    return steps / min(seconds)
