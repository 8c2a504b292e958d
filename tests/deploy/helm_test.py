"""The chart in a real control plane. The pods that it yields run as plain processes."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import grpc
import pytest
import yaml

from tests.deploy import kubelet
from tests.deploy.kubernetes import CHART, GPU_NODES, Kubernetes, Release
from tests.deploy.servers import DEPLOY, Servers, free_port, run, tool
from tests.support.bucket import Bucket
from tests.support.models import read_files
from tests.support.programs import QUANTCTL, QUANTD

RULES = (DEPLOY / "prometheus/rules.yml").read_text()
SERVING = b"\x08\x01"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as started:
        started.boot()
        yield started


@pytest.fixture(scope="module")
def folder():
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        yield Path(name)


@pytest.fixture(scope="module")
def release(cluster):
    values = {
        "dedicated.gpus": 8,
        "daemon.devices": "cpu:2",
        "storage.claim": "models",
        "jobs.claim": "state",
        "monitoring": {"enabled": True, "rules": RULES, "labels": {"team": "gpu"}},
        "sweep.enabled": True,
        # A CPU's times are noise.
        "sweep.failOn": ["missing", "unswept"],
        "sweep.extraArgs": ["--kernels=mxfp8", "--M=64", "--K=256", "--no-rotating-buffer"],
    }
    installed = Release(cluster, "dedicated", "restricted", values)
    room = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    claim = room | {"resources": {"requests": {"storage": "1Gi"}}}
    for name in ("models", "state"):
        volume = room | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": f"/{name}"}}
        metadata = {"name": name, "namespace": "dedicated"}
        for kind, spec in {"PersistentVolume": volume, "PersistentVolumeClaim": claim}.items():
            cluster.create({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})
    return installed


def is_serving(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        try:
            return channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=10) == SERVING
        except grpc.RpcError:
            return False


def start_daemon(release, servers, folder):
    """Runs a daemon's pod until its probes pass. Gives the Services' addresses on loopback."""
    pod = release.pods("daemon", len(GPU_NODES))[0]
    (container,) = pod["spec"]["containers"]
    numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
    ports = {number: free_port() for number in numbers.values()}
    binds = {f"0.0.0.0:{number}": f"127.0.0.1:{port}" for number, port in ports.items()}
    servers.start(*kubelet.command(release, pod, folder, binds))
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        servers.until(lambda probe=probe: is_serving(ports[container[probe]["grpc"]["port"]]))
    servers.until(lambda: servers.ports() == set(ports.values()))
    addresses = {}
    for service in release.get("services"):
        assert service["spec"]["selector"]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        for port in service["spec"]["ports"]:
            name = f"{service['metadata']['name']}.{release.namespace}.svc:{port['port']}"
            addresses[name] = f"127.0.0.1:{ports[numbers[port['targetPort']]]}"
    return addresses


@pytest.fixture(scope="module")
def addresses(release, folder):
    with Servers(folder) as servers:
        yield start_daemon(release, servers, folder)


def run_pod(release, pod, folder, addresses):
    command = kubelet.command(release, pod, folder, addresses)
    environment = kubelet.environment(release, pod, folder)
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    kubelet.report(release, pod, result.returncode)
    return result


def verdict(release, pod):
    """How the pod's Job ends."""

    name = pod["metadata"]["labels"]["job-name"]

    def ended():
        (job,) = release.get("jobs", f"--field-selector=metadata.name={name}")
        conditions = job["status"].get("conditions", [])
        return [one["reason"] for one in conditions if one["type"] in ("Complete", "Failed")]

    return release.cluster.until(ended)[0]


def test_the_control_plane_listens_on_loopback_only(cluster):
    assert cluster.ports() == set(cluster.own_ports)


def test_dedicated_daemons_take_the_gpus_of_gpu_nodes(release):
    pods = release.pods("daemon", len(GPU_NODES))
    assert sorted(pod["spec"]["nodeName"] for pod in pods) == GPU_NODES
    resources = pods[0]["spec"]["containers"][0]["resources"]
    assert resources["requests"]["nvidia.com/gpu"] == "8"


def test_the_monitor_finds_the_metrics_port_of_the_headless_service(release):
    (monitor,), (rule,) = release.get("servicemonitors"), release.get("prometheusrules")
    selector = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
    (service,) = release.get("services", f"--selector={selector}")
    assert service["spec"]["clusterIP"] == "None"
    assert monitor["spec"]["endpoints"][0]["port"] in [p["name"] for p in service["spec"]["ports"]]
    assert f'up{{job="{service["metadata"]["labels"][monitor["spec"]["jobLabel"]]}"}}' in RULES
    assert rule["spec"] == yaml.safe_load(RULES)
    assert monitor["metadata"]["labels"]["team"] == rule["metadata"]["labels"]["team"] == "gpu"


def test_the_daemon_admits_only_a_client_with_a_certificate(addresses, folder):
    name = "test-quantd.dedicated.svc"
    info = [QUANTCTL, "info", "--server", addresses[f"{name}:7470"], f"--tls-server-name={name}"]
    tls = folder / "test-quantd-server-tls"
    info += [f"--tls-ca={tls}/ca.crt"]
    run(*info, f"--tls-cert={tls}/tls.crt", f"--tls-key={tls}/tls.key")
    refused = subprocess.run(info, capture_output=True, text=True, timeout=300)
    assert refused.returncode == 1 and f"cannot reach a daemon at {info[3]}" in refused.stderr


def test_a_daemon_runs_a_remote_job_and_stores_it_under_its_nodes_name(
    addresses, folder, checkpoint
):
    name, tls = "test-quantd.dedicated.svc", folder / "test-quantd-server-tls"
    client = ["--server", addresses[f"{name}:7470"], f"--tls-server-name={name}", "--remote"]
    client += [f"--tls-ca={tls}/ca.crt", f"--tls-cert={tls}/tls.crt", f"--tls-key={tls}/tls.key"]
    source = shutil.copytree(checkpoint.source, folder / "data/source")
    run(QUANTCTL, "quantize", source, folder / "data/remote", *checkpoint.flags, *client)
    assert read_files(folder / "data/remote") == checkpoint.expected
    (record,) = folder.glob("state/*/jobs/*/job.json")
    assert record.parents[2].name in GPU_NODES


def test_the_sweep_names_nodes_and_holds_them_to_its_history(release, addresses, folder):
    def sweep(name):
        release.kubectl("create", "job", name, "--from=cronjob/test-quantd-sweep")
        (pod,) = release.pods("sweep", 1)
        return pod, run_pod(release, pod, folder, addresses)

    pod, result = sweep("first")
    assert verdict(release, pod) == "CompletionsReached", result.stderr
    report = (folder / f"data/sweeps/{pod['metadata']['name']}.html").read_text()
    assert "cpu-0" in report and "cpu-1" in report and list(folder.glob("data/sweeps/*.csv"))
    (kept,) = folder.glob("data/sweeps/*.json")
    results = json.loads(kept.read_text())
    (node,) = {row["host"] for row in results["rows"]}
    assert node in GPU_NODES

    results["devices"].append(results["devices"][0] | {"id": "GPU-gone"})
    kept.write_text(json.dumps(results))
    pod, result = sweep("second")
    assert verdict(release, pod) == "BackoffLimitExceeded"
    assert re.search(rf"^MISSING {node} \S+ GPU-gone", result.stdout, re.MULTILINE)
    assert len(list(folder.glob("data/sweeps/*.json"))) == 2


def test_the_indexed_job_changes_no_byte(release, addresses, folder, checkpoint):
    secrets = release.get("secrets", "--field-selector=type=kubernetes.io/tls")
    job = {"source": str(checkpoint.source), "destination": "/data/out dir", "parts": 3}
    release.upgrade({"quantize": job | {"extraArgs": checkpoint.flags[1:]}})
    kept = release.get("secrets", "--field-selector=type=kubernetes.io/tls")
    assert len(kept) == 2 and [one["data"] for one in kept] == [one["data"] for one in secrets]

    lost, *others = release.pods("quantize", 3)
    assert {pod["spec"]["nodeName"] for pod in [lost, *others]} == set(GPU_NODES)
    kubelet.report(release, lost, 137)
    for pod in others:
        assert (result := run_pod(release, pod, folder, addresses)).returncode == 0, result.stderr
    assert not (folder / "data/out dir").exists()
    (retry,) = release.pods("quantize", 1)
    result = run_pod(release, retry, folder, addresses)
    assert verdict(release, retry) == "CompletionsReached", result.stderr
    assert read_files(folder / "data/out dir") == checkpoint.expected


def test_the_job_runs_from_bucket_to_bucket(release, addresses, folder, checkpoint, tmp_path):
    with Bucket(tmp_path, Path(os.environ["QUANTD_S3"])) as bucket:
        bucket.upload(checkpoint.source, "in")
        secret = {"apiVersion": "v1", "kind": "Secret", "stringData": bucket.settings}
        release.cluster.create(secret | {"metadata": {"name": "s3", "namespace": "dedicated"}})
        job = {"source": bucket.address("in"), "destination": bucket.address("out"), "parts": 2}
        job |= {"bucketSecret": "s3", "extraArgs": checkpoint.flags[1:]}
        release.upgrade({"quantize": job})
        for pod in release.pods("quantize", 2):
            result = run_pod(release, pod, folder, addresses)
            assert result.returncode == 0, result.stderr
        assert verdict(release, pod) == "CompletionsReached"
        assert bucket.files("out") == checkpoint.expected


def test_wrong_input_fails_the_job_with_no_retry(release, addresses, folder):
    release.upgrade({"quantize": {"source": "/data/none", "destination": "/data/b", "parts": 1}})
    (pod,) = release.pods("quantize", 1)
    result = run_pod(release, pod, folder, addresses)
    assert result.returncode == 2 and "/data/none: No such file" in result.stderr
    assert verdict(release, pod) == "PodFailurePolicy"


def test_shared_daemons_request_no_gpu_and_serve_a_socket(cluster):
    values = {"profile": "shared", "shared.hostNamespaces": True, "daemon.devices": "cpu"}
    values["jobs.hostPath"] = "/var/lib/quantd"
    release = Release(cluster, "shared", "privileged", values)
    spec = release.pods("daemon", len(GPU_NODES))[0]["spec"]
    (container,) = spec["containers"]
    assert "nvidia.com/gpu" not in container["resources"]["requests"] and spec["hostIPC"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container["env"]
    owned = [one["command"][-1] for one in spec["initContainers"]]
    assert owned == ["/run/quantd", "/var/lib/quantd"]
    with tempfile.TemporaryDirectory(dir="/tmp") as name, Servers(Path(name)) as servers:
        start_daemon(release, servers, name)
        info = run(QUANTCTL, "info", "--json", f"--server=unix:{name}/socket/quantd.sock").stdout
    assert [device["id"] for device in json.loads(info)[0]["devices"]] == ["cpu"]


def test_the_chart_lints_and_is_for_this_version():
    run(tool("helm"), "lint", "--strict", CHART, "--set=image.repository=quantd")
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert run(QUANTD, "--version").stdout.split()[1] == chart["appVersion"]


def test_secrets_of_your_own_replace_the_generated_ones():
    values = "--set=image.repository=q,sweep.enabled=true,tls.serverSecret=a,tls.clientSecret=b"
    text = run(tool("helm"), "template", CHART, values).stdout
    assert "kind: Secret" not in text
    assert set(re.findall(r"secretName: ([\w-]+)", text)) == {"a", "b"}


@pytest.mark.parametrize(
    ("value", "word"),
    [
        ("image.repository=", "image.repository"),
        ("profile=both", "dedicated or shared"),
        ("jobs.allowHub=true", "jobs.claim or jobs.hostPath"),
        ("jobs.claim=a,storage.claim=a", "nor be storage.claim"),
        ("tls.serverSecret=a", "tls.clientSecret"),
        ("quantize.source=a,quantize.destination=b", "storage.claim"),
        ("quantize.source=s3://a/b,quantize.destination=/data/b", "storage.claim"),
        ("quantize.source=a,storage.claim=b", "quantize.destination"),
    ],
)
def test_wrong_values_are_named(value, word):
    values = f"--set=image.repository=quantd,{value}"
    assert word in run(tool("helm"), "template", CHART, values, code=1).stderr
