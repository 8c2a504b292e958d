"""make_wheel.py PACKAGE FOLDER: makes a wheel of the tree that package.sh has staged.

Hatchling builds it, and auditwheel adds the libraries. patchelf must be on the PATH.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import tomlkit

_PROJECT = Path("client/python")
_PLATFORM = "manylinux_2_28_x86_64"
_COMMANDS = "quantctl", "quantd"
# Older versions honour only the last --exclude.
_FOR_THE_PROGRAMS = "huggingface_hub>=1.0"
# auditwheel leaves a library of one of these names to the host.
_RUNTIMES = "libgcc_s.so.1", "libstdc++.so.6", "libz.so.1"


def _make_runtimes_private(package: Path) -> None:
    """Lets auditwheel bundle the SDK's libstdc++, which is newer than the platform's.

    It takes any need of GLIBCXX or CXXABI for a need of the host's library, whichever file meets
    it. Each new version has the length and the ELF hash of the old, so no table changes.
    """
    binaries = [*package.glob("bin/*"), *package.glob("lib/*")]
    renames = []
    for name in _RUNTIMES:
        (package / "lib" / f"private-{name}").symlink_to(name)
        renames += ["--replace-needed", name, f"private-{name}"]
    for path in binaries:
        subprocess.run(["patchelf", *renames, path], check=True)
        content = path.read_bytes().replace(b"GLIBCXX_3.4", b"GKYBCXX_3.4")
        path.write_bytes(content.replace(b"CXXABI_1.3", b"DHXABI_1.3"))


def _describe(package: Path) -> None:
    """As the pure client is described, with what the programs add."""
    project = tomlkit.loads((_PROJECT / "pyproject.toml").read_text()).unwrap()["project"]
    # An expression would have to cover the libraries too, and conda's labels for them are inexact.
    del project["dynamic"], project["license"]
    project["version"] = (_PROJECT / "VERSION").read_text().strip()
    project["readme"] = Path(shutil.copyfile("README.md", package / "README.md")).name
    # Hatchling's patterns do not recurse.
    notices = [
        str(one.relative_to(package)) for one in package.glob("notices/**/*") if one.is_file()
    ]
    project["license-files"] = ["LICENSE", "NOTICE", *notices]
    project["dependencies"].append(_FOR_THE_PROGRAMS)
    project["scripts"] = {name: f"quantd._programs:{name}" for name in _COMMANDS}
    shutil.copyfile("tools/pip/hatch_build.py", package / "hatch_build.py")
    wheel = {
        "core-metadata-version": "2.4",
        "hooks": {"custom": {}},
        "ignore-vcs": True,
        "packages": ["python/quantd"],
    }
    settings = {"project": project, "tool": {"hatch": {"build": {"targets": {"wheel": wheel}}}}}
    (package / "pyproject.toml").write_text(tomlkit.dumps(settings), encoding="utf-8")


def _run(package: Path, module: str, *arguments: str | Path) -> None:
    command = [sys.executable, "-I", "-m", module, *arguments]
    subprocess.run(command, cwd=package, stdout=sys.stderr, check=True)


def main(package: Path, folder: Path) -> None:
    site = package / "python/quantd"
    library = (package / "lib/libquantd_ops.so").replace(site / "libquantd_ops.so")
    _make_runtimes_private(package)
    (package / "bin").rename(site / "bin")
    subprocess.run(["patchelf", "--remove-rpath", library], check=True)
    # auditwheel finds the libraries by this path, and then replaces it.
    search = ["--force-rpath", "--set-rpath", str(package / "lib")]
    subprocess.run(["patchelf", *search, *site.glob("bin/*")], check=True)
    _describe(package)
    _run(package, "hatchling", "build", "--target=wheel", "--directory=built")
    (built,) = package.glob("built/*.whl")
    _run(package, "auditwheel", "repair", f"--plat={_PLATFORM}", "--only-plat", "-w", "done", built)
    (wheel,) = package.glob("done/*.whl")
    print(shutil.move(wheel, folder / wheel.name))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
