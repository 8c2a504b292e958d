"""The package, unpacked elsewhere and run with an empty environment."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.models import read_model, weight, write_model

SDK = Path("../sdk/bin/patchelf").resolve().parents[1]


def test_the_package_runs_the_main_job_from_its_own_libraries(tmp_path):
    contents = {"PACKAGE_NAME": "quantd", "PACKAGE_PROGRAMS": "client/quantctl server/quantd"}
    archive = subprocess.check_output(["tools/package", tmp_path], env=os.environ | contents)
    (tmp_path / "else where").mkdir()
    subprocess.run(["tar", "xf", archive.strip(), "-C", tmp_path / "else where"], check=True)
    root = tmp_path / "else where/quantd"
    write_model(tmp_path / "in", {"a.weight": weight(64, 64)})
    job = [root / "bin/quantctl", "quantize", "in", "out", "--format", "nvfp4"]
    subprocess.run(job, cwd=tmp_path, env={}, check=True)
    assert "a.weight_packed" in read_model(tmp_path / "out")

    glibc = ("libc.", "libm.", "libdl.", "librt.", "libpthread.", "libresolv.", "ld-linux")
    for name in ("quantd", "quantctl"):
        loaded = subprocess.check_output(["ldd", root / "bin" / name], text=True).splitlines()
        outside = [line for line in loaded if "=>" in line and str(root) not in line]
        assert all(line.strip().startswith(glibc) for line in outside), outside
    loaded = subprocess.check_output(["ldd", root / "lib/libquantd_ops.so"], text=True).splitlines()
    assert all(line.strip().startswith(glibc) for line in loaded if "=>" in line), loaded
    assert b"cudaLaunchKernel" not in (root / "bin/quantctl").read_bytes()

    index = json.loads((root / "notices/index.json").read_text())
    covered = {name for package in index.values() for name in package["bundled"]}
    others = {path.name for path in [*root.glob("lib/*"), *root.glob("share/*")]}
    assert covered == others - {"libquantd_ops.so"}
    texts = {
        name: [(root / "notices" / path).read_bytes().strip() for path in package["texts"]]
        for name, package in index.items()
    }
    assert all(own and all(own) for own in texts.values())
    for name, words in [
        ("ca-certificates", b"Mozilla Public License"),
        ("cli11", b"University of Cincinnati"),
        ("cuda-cccl_linux-64", b"Apache-2.0 WITH LLVM-exception"),
        ("cuda-cudart-static_linux-64", b"End User License Agreement"),
        ("cuda-nvml-dev", b"U.S. Government End Users Notice"),
        ("libcurl", b"Daniel Stenberg"),
        ("libhwy", b"Apache License"),
        ("libstdcxx", b"GNU GENERAL PUBLIC LICENSE"),
        ("libstdcxx-devel_linux-64", b"GCC RUNTIME LIBRARY EXCEPTION"),
        ("nlohmann_json", b"Niels Lohmann"),
    ]:
        assert any(words in text for text in texts[name]), name


@pytest.mark.parametrize(
    ("files", "text", "complaint"),
    [
        ([], "Use it freely.", "no conda package installed it"),
        (["libnew.so"], None, "no licence text for new 1"),
        (["libnew.so"], "\n", "no licence text for new 1"),
    ],
)
def test_a_library_with_no_notice_is_refused(
    tmp_path: Path, files: list[str], text: str | None, complaint: str
) -> None:
    record = {"name": "new", "version": "1", "build": "0", "license": "MIT", "files": files}
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta/new-1-0.json").write_text(json.dumps(record))
    (tmp_path / "libnew.so").touch()
    if text:
        (tmp_path / ".licenses/new-1-0").mkdir(parents=True)
        (tmp_path / ".licenses/new-1-0/LICENSE").write_text(text)
    arguments = [tmp_path / "notices", SDK, "../sdk/nvml_include/nvml.h", tmp_path / "libnew.so"]
    command = ["../hub/python", "-I", "tools/notices.py", *arguments]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert "libnew.so" in result.stderr and complaint in result.stderr
