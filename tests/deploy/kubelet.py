"""Stands in for a kubelet: a pod's command runs as a plain process, with folders for volumes."""

import base64
import json
import os
import re
from pathlib import Path

from tests.support.programs import QUANTCTL, QUANTD

PROGRAMS = {"quantd": QUANTD, "quantctl": QUANTCTL}


def _value(variable, pod):
    if "value" in variable:
        return variable["value"]
    if variable["valueFrom"]["fieldRef"]["fieldPath"] == "spec.nodeName":
        return pod["spec"]["nodeName"]
    path = variable["valueFrom"]["fieldRef"]["fieldPath"]
    field, key = re.fullmatch(r"metadata\.(\w+)(?:\['(.*)'\])?", path).groups()
    return pod["metadata"][field][key] if key else pod["metadata"][field]


def _mount(release, volume, folder):
    name = volume["secret"]["secretName"] if "secret" in volume else volume["name"]
    path = Path(folder, name)
    if "secret" in volume and not path.exists():
        (secret,) = release.get("secrets", f"--field-selector=metadata.name={name}")
        path.mkdir()
        for file, content in secret["data"].items():
            (path / file).write_bytes(base64.b64decode(content))
    path.mkdir(exist_ok=True)
    return path


def command(release, pod, folder, addresses):
    """The pod's command line here. `addresses` maps those of the cluster to loopback's."""
    (container,) = pod["spec"]["containers"]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    swaps = dict(addresses)
    swaps |= {f"$({one['name']})": _value(one, pod) for one in container.get("env", [])}
    for mount in container["volumeMounts"]:
        swaps[mount["mountPath"]] = str(_mount(release, volumes[mount["name"]], folder))
    pattern = re.compile("|".join(map(re.escape, swaps)))
    program, *arguments = container["command"] + container["args"]
    return [PROGRAMS[program], *(pattern.sub(lambda m: swaps[m[0]], one) for one in arguments)]


def environment(release, pod, folder):
    """The variables that the pod takes from Secrets, and its folder for temporary files."""
    found = {"TMPDIR": str(Path(folder, "scratch"))} if Path(folder, "scratch").exists() else {}
    for source in pod["spec"]["containers"][0].get("envFrom", []):
        name = source["secretRef"]["name"]
        (secret,) = release.get("secrets", f"--field-selector=metadata.name={name}")
        found |= {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
    return os.environ | found


def report(release, pod, code):
    """Tells the API server that the pod has ended."""
    (container,) = pod["spec"]["containers"]
    ended = {"name": container["name"], "state": {"terminated": {"exitCode": code}}}
    patch = {"status": {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}}
    name = pod["metadata"]["name"]
    release.kubectl("patch", "pod", name, "--subresource=status", "--patch", json.dumps(patch))
