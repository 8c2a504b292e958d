"""Writes compile_commands.json, for clang-tidy and editors. Build first, for generated headers."""

import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# GCC's own, which clang would refuse.
GCC_ONLY = (
    "-fno-canonical-system-headers",
    "-fvect-cost-model",
    "-funswitch-loops",
    "-fno-loop-",
    "-include",
)


def output(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def commands(targets: str, with_cuda: bool) -> list[dict[str, Any]]:
    """How clang compiles each source. Its first three flags choose the SDK's toolchain."""
    sdk = output("tools/env/ensure", "sdk")
    triple = "x86_64-conda-linux-gnu"
    clang = ["clang++", f"--target={triple}", f"--gcc-toolchain={sdk}"]
    clang.append(f"--sysroot={sdk}/{triple}/sysroot")
    query = ["aquery", "--noshow_progress", "--output=jsonproto", "--config=all-gpus"]
    actions = json.loads(output("./bazelw", *query, f'mnemonic("CppCompile", {targets})'))
    found = {}
    for action in actions["actions"]:
        flags = [flag for flag in action["arguments"][1:] if not flag.startswith(GCC_ONLY)]
        found[flags[flags.index("-c") + 1]] = clang + flags
    for source in output("git", "ls-files", "*.cu").splitlines() if with_cuda else []:
        flags = [
            "-std=c++20",
            "-iquote.",
            "-nocudalib",
            "--cuda-device-only",
            "--cuda-gpu-arch=sm_90a",
        ]
        # clang does not know this toolkit's version, and would assume the oldest launch syntax.
        flags += ["-Xclang", "-target-sdk-version=12.0"]
        flags += [f"--cuda-path={sdk}/targets/x86_64-linux", "-isystem", f"{ROOT}/tools/tidy"]
        found[source] = [*clang, *flags, "-c", source]
    directory = output("./bazelw", "info", "execution_root")
    return [{"directory": directory, "file": f, "arguments": a} for f, a in found.items()]


if __name__ == "__main__":
    (ROOT / "compile_commands.json").write_text(json.dumps(commands("//...", True), indent=1))
