"""The pure client as pip builds it, and the wheel that holds the programs too."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from tests.support.hub import ID, Hub
from tests.support.jobs import Host
from tests.support.models import read_files, read_model, weight, write_model

# What auditwheel adds to a library's name.
HASH = re.compile(r"-[0-9a-f]{8}(?=\.so)")
USE_ALL = """
import importlib.metadata, sys
import grpc, quantd, quantd.ops, torch
x = torch.randn(4, 32)
with quantd.Client.private() as client:
    assert torch.equal(client.quantize([x], "nvfp4")[0].data, quantd.ops.quantize(x, "nvfp4").data)
    assert client.info().version == importlib.metadata.version("quantd")
    print(client.info().version)
assert not quantd.verify_checkpoint("out", against=sys.argv[1])["faults"]
"""
USE = """
import sys
sys.modules["torch"] = None
import numpy, quantd
with quantd.Client(sys.argv[1]) as client:
    (q,) = client.quantize([numpy.full((2, 16), 6, "float32")], "nvfp4")
    print(quantd.__file__, client.dequantize([q])[0][0, 0])
"""


def test_the_wheel_works_without_pytorch(tmp_path, daemon):
    project = shutil.copytree("client/python", tmp_path / "project", copy_function=shutil.copyfile)
    (project / "src/quantd/contract.binpb").unlink(missing_ok=True)
    # This builds the wheel from the source archive, so it tries both.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", project], check=True)
    (wheel,) = project.glob("dist/*.whl")
    install = ["install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", USE, daemon.unix], env=environment)
    assert output.decode() == f"{tmp_path}/site/quantd/__init__.py 6.0\n"


def test_the_whole_wheel_does_the_main_job_with_nothing_on_the_path(tmp_path):
    contents = {"PACKAGE_NAME": "quantd", "PACKAGE_PROGRAMS": "client/quantctl server/quantd"}
    contents["PACKAGE_WHEEL"] = "1"
    wheel = subprocess.check_output(["tools/wheel", tmp_path], env=os.environ | contents).strip()
    # Its dependencies are this Python's, since a test has no index to get them from.
    venv.create(tmp_path / "venv", system_site_packages=True, symlinks=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run([python, "-I", "-m", "pip", "install", "--no-index", wheel], check=True)
    (tmp_path / "venv/bin/hf").symlink_to(Path(sys.executable).with_name("hf"))
    source = write_model(tmp_path / "in", {"a.weight": weight(64, 64)})
    with Hub(tmp_path / "home", {"main": source}) as hub:
        options = {"cwd": tmp_path, "env": hub.settings | {"PATH": ""}, "text": True}
        job = [python.with_name("quantctl"), "quantize", ID, "out", "--format=nvfp4"]
        subprocess.check_call(job, **options)
        version = subprocess.check_output([python, "-c", USE_ALL, ID], **options)
        with Host(
            tmp_path, "--allow-hub", path=python.with_name("quantd"), env=options["env"]
        ) as host:
            host.run("quantize", ID, host.root / "out", "--format=nvfp4")
    assert read_files(host.root / "out") == read_files(tmp_path / "out")
    assert "a.weight_packed" in read_model(tmp_path / "out")
    assert version == Path("client/python/VERSION").read_text()

    glibc = ("libc.", "libm.", "libdl.", "librt.", "libpthread.", "libresolv.", "ld-linux")
    (package,) = tmp_path.glob("venv/lib/*/site-packages/quantd")
    libraries = package.with_name("quantd.libs")
    for path in [*package.glob("bin/*"), package / "libquantd_ops.so"]:
        for line in subprocess.check_output(["ldd", path], env={}, text=True).splitlines():
            own = HASH.search(line) and Path(line.split()[2]).resolve().parent == libraries
            assert "=>" not in line or own or line.strip().startswith(glibc), line

    (info,) = package.parent.glob("quantd-*.dist-info")
    metadata = importlib.metadata.Distribution.at(info).metadata
    assert wheel.endswith(b"-py3-none-manylinux_2_28_x86_64.whl")
    assert re.findall("Root-Is-Purelib: (.*)", (info / "WHEEL").read_text()) == ["false"]
    assert os.path.getsize(wheel) < 100e6
    assert "huggingface-hub>=1.0" in [
        requirement.replace("_", "-") for requirement in metadata.get_all("Requires-Dist")
    ]
    assert "License-Expression" not in metadata and "License" not in metadata
    index = json.loads((info / "licenses/notices/index.json").read_text())
    covered = {name for one in index.values() for name in one["bundled"]}
    assert covered == {HASH.sub("", path.name) for path in libraries.iterdir()}
    assert all(one["texts"] for one in index.values())
    texts = {f"notices/{path}" for one in index.values() for path in one["texts"]}
    assert {*metadata.get_all("License-File")} == {
        "LICENSE",
        "NOTICE",
        "notices/index.json",
        *texts,
    }
    assert all((info / "licenses" / path).read_bytes().strip() for path in texts)
