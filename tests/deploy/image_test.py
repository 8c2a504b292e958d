"""Builds the Dockerfile over a real package with Buildah, on a base that holds only glibc."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.deploy.servers import DEPLOY, debian_environment, need_namespaces, run, tool
from tests.support.models import read_files
from tests.support.programs import QUANTCTL, QUANTD, ROOT, program

GLIBC = ["libc.so.6", "libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libresolv.so.2"]


def package(folder):
    """Runs the packaging script among the files that Bazel would give it."""
    files = Path(program("tools/package.runfiles/quantd"))
    contents = {"PACKAGE_NAME": "quantd", "PACKAGE_PROGRAMS": f"{QUANTD} {QUANTCTL}"}
    run(ROOT / "tools/package.sh", folder / "dist", cwd=files, env=os.environ | contents)
    return folder / "dist"


def base(folder):
    for path in [*(f"lib/x86_64-linux-gnu/{name}" for name in GLIBC), "lib64/ld-linux-x86-64.so.2"]:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("/", path), folder / path)
    for name in ("dev", "proc", "tmp"):
        (folder / name).mkdir()
    (folder / "tmp").chmod(0o1777)
    (folder / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
    return folder


def test_the_image_runs_both_programs_and_a_job_as_a_plain_user(tmp_path, checkpoint):
    environment = debian_environment() | {"BUILDAH_ISOLATION": "chroot"}
    need_namespaces()
    policy = tmp_path / "policy.json"
    policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    storage = [f"--root={tmp_path}/root", f"--runroot={tmp_path}/run", "--storage-driver=vfs"]
    local = ["--pull-never", f"--signature-policy={policy}"]

    def buildah(*arguments):
        return run("buildah", *storage, *arguments, env=environment).stdout.strip()

    buildah("build", *local, "--tag=localhost/glibc", base(tmp_path / "base"))
    dockerfile = [f"--file={DEPLOY}/Dockerfile", "--build-arg=BASE=localhost/glibc"]
    buildah("build", *local, "--tag=localhost/quantd", *dockerfile, package(tmp_path))
    config = json.loads(buildah("inspect", "localhost/quantd"))["OCIv1"]["config"]
    assert int(config["User"].split(":")[0]) > 0
    listening = {f"{port}/tcp" for port in re.findall(r":(\d+)\b", " ".join(config["Cmd"]))}
    assert listening == config["ExposedPorts"].keys()

    assert "--state-dir=/var/lib/quantd" in config["Cmd"] and "/var/lib/quantd" in config["Volumes"]

    root = buildah("mount", buildah("from", *local, "localhost/quantd"))
    enter = f"mount --rbind /dev {root}/dev && mount --rbind /proc {root}/proc && exec "
    enter += f"{tool('chroot')} --userspec={config['User']} {root} "
    variables = dict(one.split("=", 1) for one in config["Env"])
    info = run(
        tool("unshare"), "--mount", "sh", "-c", enter + "quantctl info --json", env=variables
    ).stdout
    assert json.loads(info)[0]["devices"]

    for path in Path(shutil.copytree(checkpoint.source, f"{root}/tmp/in")).iterdir():
        path.chmod(0o644)
    flags = "--listen=127.0.0.1:0 --metrics-listen=off --insecure --stop-with-stdin"
    daemon = f"{enter} quantd {flags} --state-dir=/var/lib/quantd --data-root=/tmp"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": variables}
    with subprocess.Popen([tool("unshare"), "--mount", "sh", "-c", daemon], **pipes) as process:
        server = re.search(r"listen=(\S+)", process.stdout.readline())[1]
        job = "quantize", "/tmp/in", "/tmp/out", *checkpoint.flags
        run(QUANTCTL, *job, "--remote", f"--server={server}")
    assert read_files(Path(root, "tmp/out")) == checkpoint.expected
