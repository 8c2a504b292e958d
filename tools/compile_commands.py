"""Writes compile_commands.json, for clang-tidy and editors. Build first, for generated headers."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# GCC's own, which clang would refuse.
GCC_ONLY = ("-fno-canonical-system-headers", "-fvect-cost-model", "-funswitch-loops")


def output(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def main() -> None:
    sdk = output("tools/env/ensure", "sdk")
    triple = "x86_64-conda-linux-gnu"
    clang = ["clang++", f"--target={triple}", f"--gcc-toolchain={sdk}"]
    clang.append(f"--sysroot={sdk}/{triple}/sysroot")
    query = ["aquery", "--noshow_progress", "--output=jsonproto", 'mnemonic("CppCompile", //...)']
    commands = {}
    for action in json.loads(output("./bazelw", *query))["actions"]:
        flags = [flag for flag in action["arguments"][1:] if not flag.startswith(GCC_ONLY)]
        commands[flags[flags.index("-c") + 1]] = clang + flags
    cuda = f"{sdk}/targets/x86_64-linux"
    for source in output("git", "ls-files", "*.cu").splitlines():
        flags = ["-std=c++20", "-iquote.", "-nocudalib", "-nocudainc", "--cuda-device-only"]
        flags += ["--cuda-gpu-arch=sm_90a", "-isystem", f"{cuda}/include", "-isystem", "tools/tidy"]
        commands[source] = [
            *clang,
            *flags,
            "-include",
            "__clang_cuda_runtime_wrapper.h",
            "-c",
            source,
        ]
    directory = output("./bazelw", "info", "execution_root")
    entries = [{"directory": directory, "file": f, "arguments": a} for f, a in commands.items()]
    (ROOT / "compile_commands.json").write_text(json.dumps(entries, indent=1))


if __name__ == "__main__":
    main()
