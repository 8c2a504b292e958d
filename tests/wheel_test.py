"""The Python client as pip builds it."""

import os
import shutil
import subprocess
import sys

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
