"""What the serving tests need of their host."""

import importlib.util
import shutil
import subprocess
import sys

from tests.loaders.gpus import GPUS


def generation_or_skip():
    """That of the first GPU. With none, or no vLLM, it says so and exits. It starts no CUDA."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader", "--id=0"]
    answer = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True)
    if not answer or answer.returncode != 0:
        why = "there is no NVIDIA GPU"
    elif not importlib.util.find_spec("vllm"):
        why = f"{sys.executable} has no vLLM"
    else:
        capability = round(10 * float(answer.stdout))
        known = [name for name, (_, least) in GPUS.items() if least <= capability]
        if known:
            return known[-1]
        why = "the GPU is older than Ampere"
    print(f"Skipped, since {why}\n0 passed, 0 failed, 1 skipped")
    sys.exit(0)
