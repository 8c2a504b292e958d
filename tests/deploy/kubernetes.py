"""A Kubernetes control plane on loopback: etcd, the API server, controllers and the scheduler."""

import json
import os
import secrets
import subprocess

from tests.deploy.servers import DEPLOY, Servers, free_port, run, tool

CHART = DEPLOY / "helm/quantd"
GPU_NODES = ["gpu1", "gpu2"]


def node(name, gpus):
    room = {"cpu": "64", "memory": "256Gi", "pods": "100", "nvidia.com/gpu": str(gpus)}
    labels = {"kubernetes.io/hostname": name, "nvidia.com/gpu.present": str(gpus > 0).lower()}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}] if gpus else []},
        "status": {"capacity": room, "allocatable": room},
    }


def operator_kind(kind):
    """Makes the server know one of the Prometheus Operator's kinds, though not its fields."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


class Kubernetes(Servers):
    def __init__(self, folder):
        self.env = os.environ | {"KUBECONFIG": f"{folder}/kubeconfig", "HOME": str(folder)}
        super().__init__(folder, self.env)
        self.folder, self.own_ports = folder, [free_port() for _ in range(3)]

    def boot(self):
        store, peer = (f"http://127.0.0.1:{port}" for port in self.own_ports[:2])
        self.start(
            tool("etcd"),
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self._write_credentials()
        self.start(
            tool("kube-apiserver"),
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            f"--secure-port={self.own_ports[2]}",
            "--advertise-address=127.0.0.1",
            # It would refuse to list a loopback address as the cluster's own Service.
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.1.0.0/24",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=test",
            "--service-account-key-file=server.key",
            "--service-account-signing-key-file=server.key",
            # No kubelet will ever say that a node is ready.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        ready = [tool("kubectl"), "get", "--raw=/readyz"]
        self.until(lambda: not subprocess.run(ready, env=self.env, capture_output=True).returncode)
        client = ["--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false"]
        controllers = "--controllers=daemonset,job,serviceaccount,persistentvolume-binder"
        self.start(tool("kube-controller-manager"), *client, controllers)
        self.start(tool("kube-scheduler"), *client)
        self.create(node("plain", 0), *(node(name, 8) for name in GPU_NODES))
        self.create(operator_kind("ServiceMonitor"), operator_kind("PrometheusRule"))
        self.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")

    def _write_credentials(self):
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout server.key"
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        run(tool("openssl"), *request.split(), *names, "-out", "server.crt", cwd=self.folder)
        token = secrets.token_hex()
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = f"https://127.0.0.1:{self.own_ports[2]}"
        cluster = {"server": server, "certificate-authority": "server.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").touch(mode=0o600)
        (self.folder / "kubeconfig").write_text(json.dumps(config))

    def kubectl(self, *arguments, **options):
        return run(tool("kubectl"), *arguments, env=self.env, **options).stdout

    def create(self, *objects):
        self.kubectl("create", "--filename=-", input="".join(map(json.dumps, objects)))


class Release:
    """The chart, installed in a namespace of its own that enforces a Pod Security level."""

    def __init__(self, cluster, namespace, level, values):
        self.cluster, self.namespace = cluster, namespace
        metadata = {"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": level}}
        cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        cluster.until(lambda: self.get("serviceaccounts"))
        self._values = {"image.repository": "quantd"} | values
        self.upgrade({})

    def upgrade(self, values):
        flags = [f"--set-json={k}={json.dumps(v)}" for k, v in (self._values | values).items()]
        release = ["test", CHART, f"--namespace={self.namespace}", *flags]
        rendered = run(tool("helm"), "template", *release).stdout
        self.kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", input=rendered)
        run(tool("helm"), "upgrade", "--install", *release, env=self.cluster.env)

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(f"--namespace={self.namespace}", *arguments, **options)

    def get(self, kind, *flags):
        return json.loads(self.kubectl("get", kind, "--output=json", *flags))["items"]

    def pods(self, component, count):
        """Waits until that many are on nodes and have not ended."""

        def placed():
            fields = "--field-selector=spec.nodeName!=,status.phase=Pending"
            pods = self.get("pods", f"--selector=app.kubernetes.io/component={component}", fields)
            return len(pods) == count and pods

        return self.cluster.until(placed)
