"""Every flag that deploy/ gives to quantd or quantctl is in that command's --help."""

import re
import shlex

import pytest
import yaml

from tests.deploy.kubelet import PROGRAMS
from tests.deploy.kubernetes import CHART
from tests.deploy.servers import DEPLOY, run, tool


def check(words):
    command = words[:2] if words[0] == "quantctl" else words[:1]
    text = run(PROGRAMS[command[0]], *command[1:], "--help").stdout
    # A flag that is only mentioned in another's description does not count.
    known = re.findall(r"^ {1,12}((?:-[\w-]+,? *)+)", text, re.MULTILINE)
    used = set(re.findall(r"(?<![\w-])--[\w-]+", " ".join(words)))
    assert used and used <= set(re.findall(r"--[\w-]+", " ".join(known))), words


def containers(tree):
    if isinstance(tree, dict) and "containers" in tree:
        yield from tree["containers"]
    elif isinstance(tree, dict):
        for branch in tree.values():
            yield from containers(branch)


def test_the_chart():
    values = "image.repository=q,profile=shared,storage.claim=c,sweep.enabled=true,sweep.baseline=b"
    values += ",quantize.source=a,quantize.destination=b"
    values += ",jobs.hostPath=/j,jobs.allowHub=true,jobs.allowBuckets={s3://b/p:ro},jobs.secret=s"
    text = run(tool("helm"), "template", CHART, f"--set={values}").stdout
    found = [one for document in yaml.safe_load_all(text) for one in containers(document)]
    assert len(found) == 3
    for container in found:
        check(container["command"] + container["args"])


@pytest.mark.parametrize("name", ["quantize", "sweep", "merge"])
def test_a_slurm_script(name):
    text = (DEPLOY / f"slurm/{name}.sbatch").read_text().replace("\\\n", "")
    (line,) = re.findall(r"^(?:exec )?(quantctl .*)", text, re.MULTILINE)
    check(shlex.split(line))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("Dockerfile", r"(?s)^CMD (.*?\])"),
        ("compose.yaml", r"command: (.*)"),
        ("systemd/quantd.service", r"^(?:Environment|ExecStart)=(.*)"),
    ],
)
def test_a_daemons_command_line(name, pattern):
    check(["quantd", *re.findall(pattern, (DEPLOY / name).read_text(), re.MULTILINE)])
