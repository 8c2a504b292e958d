"""notices.py FOLDER SDK NVML_HEADER FILE...: writes the notices for the work of others.

That is each bundled FILE, and what is compiled in. FOLDER gets the licence texts of the conda
packages that they came from, and index.json, which says what each covers.
"""

import json
import re
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

_CUDA = "targets/x86_64-linux"
# One file of each package whose code is compiled in, since no binary says where its code is from.
_COMPILED_IN = (
    "include/CLI/CLI.hpp",
    "include/hwy/highway.h",
    "include/nlohmann/json.hpp",
    "lib/gcc/*/*/crtbeginS.o",
    "lib/gcc/*/*/libgcc.a",
    "lib/gcc/*/*/libstdc++.a",
    "nvvm/libdevice/libdevice.*.bc",
    f"{_CUDA}/include/crt/host_runtime.h",
    f"{_CUDA}/include/cuda.h",
    f"{_CUDA}/include/nv/target",
    f"{_CUDA}/lib/libcudart_static.a",
    "x86_64-conda-linux-gnu/sysroot/usr/lib64/libc_nonshared.a",
)
# These open with terms that their packages' licence files lack.
_HEADERS_WITH_TERMS = "cuda.h", "nvml.h", "target"
_OPENING_COMMENT = re.compile(rb"\s*(/\*.*?\*/\n|(//[^\n]*\n)+)", re.DOTALL)


@dataclass
class _Package:
    prefix: Path
    name: str
    version: str
    build: str
    license: str
    files: list[str]
    bundled: list[Path] = field(default_factory=list)
    compiled_in: list[Path] = field(default_factory=list)


@cache
def _packages(prefix: Path) -> dict[str, _Package]:
    records = (json.loads(path.read_bytes()) for path in prefix.glob("conda-meta/*.json"))
    keys = "name", "version", "build", "license", "files"
    return {one["name"]: _Package(prefix, *(one.get(key, "") for key in keys)) for one in records}


def _owner(path: Path) -> _Package:
    path = path.resolve()
    for prefix in path.parents:
        for package in _packages(prefix).values():
            if str(path.relative_to(prefix)) in package.files:
                return package
    sys.exit(f"Cannot package {path}: no conda package installed it, so it has no notice")


def _own_texts(package: _Package) -> dict[str, bytes]:
    """Those that tools/env/ensure has kept, and those that the package installs."""
    kept = package.prefix / ".licenses" / f"{package.name}-{package.version}-{package.build}"
    paths = {str(path.relative_to(kept)): path for path in kept.rglob("*") if path.is_file()}
    for name in package.files:
        if installed := name.partition("share/licenses/")[2]:
            paths[installed] = package.prefix / name
    return {name: text for name, path in paths.items() if (text := path.read_bytes()).strip()}


def _texts(package: _Package) -> dict[str, bytes]:
    texts = _own_texts(package)
    if package.license == "GPL-3.0-only WITH GCC-exception-3.1":
        # None of GCC's packages has the GPL itself, and only some have the exception.
        others = _packages(package.prefix)
        gpl = _own_texts(others["binutils_impl_linux-64"]).get("COPYING3")
        exception = texts or _own_texts(others["gcc_impl_linux-64"])
        texts = exception | {"COPYING3": gpl} if gpl and exception else {}
    if not texts:
        sys.exit(
            f"Cannot package {(package.bundled + package.compiled_in)[0].name}: "
            f"{package.prefix}/.licenses has no licence text for {package.name} {package.version}"
        )
    for header in package.compiled_in:
        if header.name in _HEADERS_WITH_TERMS:
            if not (comment := _OPENING_COMMENT.match(header.read_bytes())):
                sys.exit(f"Cannot package {header}: it no longer opens with its notice")
            texts[f"{header.name}.txt"] = comment[1]
    return texts


def _find(sdk: Path, pattern: str) -> Path:
    return next(sdk.glob(pattern), None) or sys.exit(f"Cannot package: {sdk} has no {pattern}")


def main(folder: Path, sdk: Path, nvml_header: Path, *bundled: Path) -> None:
    used = {}
    for path in bundled:
        package = _owner(path)
        package.bundled.append(path)
        used[package.name] = package
    for path in [*(_find(sdk, pattern) for pattern in _COMPILED_IN), nvml_header]:
        package = _owner(path)
        package.compiled_in.append(path)
        used[package.name] = package

    index = {}
    for name, package in sorted(used.items()):
        texts = {f"{name}/{path}": text for path, text in _texts(package).items()}
        for target, text in texts.items():
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            (folder / target).write_bytes(text)
        index[name] = {
            "version": package.version,
            "build": package.build,
            "declared_license": package.license,
            "bundled": sorted({path.name for path in package.bundled}),
            "compiled_in": sorted(path.name for path in package.compiled_in),
            "texts": sorted(texts),
        }
    (folder / "index.json").write_text(json.dumps(index, indent=2) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
